"""How long a step would take on any set of nodes, from what each has measured. No such set need have met."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, isclose

from rdzv.membership.decisions import Seating
from rdzv.membership.records import Link, Speed
from rdzv.sync.speed.balance import Pace, best_seconds
from rdzv.sync.traffic import Traffic

COPY_BYTES_PER_SECOND = 2e9  # into the buckets and back, and between the workers of one node
REPORT_SECONDS = 0.001  # of the host's work for each step's exchange
LARGE_ERROR = 0.2
BACKWARD_FRACTION = 2 / 3  # of a micro-batch's time


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    workers: tuple[Speed, ...]
    is_training: bool = False

    @property
    def links(self) -> dict[str, Link]:
        return {node: link for worker in self.workers for node, link in (worker.links or {}).items()}

    @property
    def step(self) -> int:
        return max(worker.step for worker in self.workers)

    @property
    def batches_per_second(self) -> float:
        return sum(1 / worker.batch_seconds for worker in self.workers)


Nodes = Sequence[Node]


def timed_nodes(seating: Seating) -> list[Node]:
    """Those that have told enough for a forecast. One that trains counts with the workers that it has so far."""
    nodes = []
    for id_ in dict.fromkeys(member.node for member in seating.candidates):
        members = [each for each in seating.candidates if each.node == id_]
        sitting = [each for each in members if each.id in seating.sitting]
        speeds = [each.speed for each in sitting or members if each.speed and each.speed.batch_seconds]
        if len(speeds) == len(sitting or members) and all(map(seating.has_timed_links, sitting or members)):
            nodes.append(Node(id_, members[0].name.removesuffix("/0"), tuple(speeds), is_training=bool(sitting)))
    return nodes


@dataclass(frozen=True)
class Forecast:
    nodes: Nodes  # by seniority
    traffic: Traffic
    measured_seconds: float | None = None  # of a step on the nodes that train now

    @cached_property
    def training(self) -> list[Node]:
        return [node for node in self.nodes if node.is_training]

    @cached_property
    def pieces(self) -> int:
        return max(worker.pieces for node in self.nodes for worker in node.workers)

    def step_seconds(self, nodes: Nodes) -> float:
        """What was measured wins. What the model missed there, it would miss in a similar group too."""
        if self.measured_seconds and list(nodes) == self.training:
            return self.measured_seconds
        if len(nodes) == 1 and (nodes[0].is_training or not self.training):
            return self.modelled_seconds(nodes)
        missed = [each.excess_seconds for node in nodes for each in node.workers if each.excess_seconds]
        if len(nodes) > 1 and len(self.training) > 1 and self.measured_seconds:
            error = self.measured_seconds - self.modelled_seconds(self.training)
            # Where the links did better than they were timed, other links would do so in proportion.
            missed.append(error if error > 0 else error * self._sync_seconds(nodes) / self._sync_seconds(self.training))
        return max(self.compute_seconds(nodes), self.modelled_seconds(nodes) + max(missed, default=0))

    @property
    def is_far_off(self) -> bool:
        """Whether the nodes that train take so much more or less time than modelled that a link may have changed."""
        if len(self.training) < 2 or not self.measured_seconds:
            return False
        return not isclose(self.measured_seconds, self.modelled_seconds(self.training), rel_tol=LARGE_ERROR)

    def modelled_seconds(self, nodes: Nodes) -> float:
        paces, traffic = self._paces(nodes), self.traffic
        compute, workers = self.compute_seconds(nodes), len(paces)
        if workers == 1:
            return compute
        link = self.link_among(nodes)
        # In a ring, each link carries about twice the tensor. The relay's own link carries one for each worker.
        copies = workers if link.is_relayed else 2 * (workers - 1) / workers
        sending = copies * traffic.summed_bytes / link.bytes_per_second
        hidden = BACKWARD_FRACTION * min(pace.per_piece for pace in paces) if traffic.overlaps_backward else 0
        trips = traffic.round_trips + (workers - 1 if traffic.summed_bytes else 0)
        waiting = max(0, sending - hidden) + trips * link.round_trip
        host = REPORT_SECONDS + traffic.summed_bytes / COPY_BYTES_PER_SECOND
        copies_behind = (workers - 1) * (workers if link.is_relayed else 1)
        return max(compute + waiting + host, copies_behind * traffic.background_bytes / link.bytes_per_second)

    def compute_seconds(self, nodes: Nodes) -> float:
        return best_seconds(self._paces(nodes), self.pieces)

    def heal_seconds(self, nodes: Nodes) -> float:
        """For which the run would stand still, while its state goes to those that lack it."""
        holders = self.training or [max(nodes, key=lambda node: node.step)]
        lacking = [node for node in nodes if node not in holders]
        if not (lacking and any(node.step for node in self.nodes)):
            return 0
        size = max(worker.state_bytes for node in self.nodes for worker in node.workers)
        return len(lacking) * size / self.link_among([holders[0], *lacking]).bytes_per_second

    def link_among(self, nodes: Nodes) -> Link:
        """The worst of those that were timed between them, and of their own."""
        ids = {node.id for node in nodes}
        if len(ids) == 1:
            return Link(bytes_per_second=COPY_BYTES_PER_SECOND)
        # A spare keeps timing its link, so what others once found of it is out of date.
        untimed = {node.id for node in nodes if node.is_training or not node.links}
        between = [
            link for node in nodes for peer, link in node.links.items() if peer in (ids if link.is_relayed else untimed)
        ]
        links = [*between, *map(self.link_of, nodes)]
        return Link(
            bytes_per_second=min(link.bytes_per_second for link in links),
            round_trip=max(link.round_trip for link in links),
            is_relayed=any(link.is_relayed for link in between),
        )

    def link_of(self, node: Node) -> Link:
        """Each node has one link to the router, so the best that was timed from or to it is its own."""
        return self._own_links[node.id]

    def with_batch(self, times_as_large: int = 1, times_as_many_pieces: int = 1) -> "Forecast":
        def changed(speed: Speed) -> Speed:
            pieces = speed.pieces * times_as_large * times_as_many_pieces
            return speed.model_copy(update={"batch_seconds": speed.batch_seconds * times_as_large, "pieces": pieces})

        nodes = [replace(node, workers=tuple(map(changed, node.workers))) for node in self.nodes]
        return Forecast(nodes, self.traffic)

    @cached_property
    def _own_links(self) -> dict[str, Link]:
        def best(node: Node) -> Link:
            links = [*node.links.values(), *(link for other in self.nodes if (link := other.links.get(node.id)))]
            return max(links, key=lambda link: link.bytes_per_second, default=Link(bytes_per_second=inf))

        return {node.id: best(node) for node in self.nodes}

    def _sync_seconds(self, nodes: Nodes) -> float:
        return self.modelled_seconds(nodes) - self.compute_seconds(nodes)

    def _paces(self, nodes: Nodes) -> list[Pace]:
        """A dry run makes no update. Until a worker has made one, it counts as slow at that as the others."""
        guess = max(worker.update_seconds for node in self.nodes for worker in node.workers)
        workers = [worker for node in nodes for worker in node.workers]
        return [Pace(each.batch_seconds / self.pieces, each.update_seconds or guess) for each in workers]
