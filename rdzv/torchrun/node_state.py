"""How far a node has got with its start, for `rdzv launch`."""

from rdzv.base.start_state import StartState
from rdzv.membership import decisions
from rdzv.membership.records import View


def node_state(node: str, nodes: View, workers: View) -> StartState | None:
    """None while it is still starting, and may yet fail on a mistake in its settings."""
    generation = workers.generation
    if generation and generation.state == "open":
        own = [id_ for id_, worker in workers.members.items() if worker.node == node]
        if set(own) & set(generation.members):
            return "training"
        if any(workers.members[id_].standby for id_ in own):
            return "spare"
    if node not in nodes.members:
        return None
    if left_out := decisions.seat(nodes).left_out.get(node):
        return "spare" if isinstance(left_out, decisions.Wait) and left_out.is_spare else None
    return "waiting" if decisions.shortage(nodes) else None
