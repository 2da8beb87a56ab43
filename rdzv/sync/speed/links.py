"""What a step's times cannot tell: how much of them is latency, and whose link is the slow one."""

import time
from functools import partial

import torch

from rdzv.base.link_timing import round_trip_seconds
from rdzv.group.base import Group

PROBE_BYTES = 2 << 20


def measure_round_trip(group: Group) -> float:
    return round_trip_seconds(partial(group.gather, None))


def measure_links(group: Group) -> dict[str, float]:
    """Bytes a second, by node. Each node is timed with both of its neighbours, and the better time is its own.

    This times the group's own transfers, in both directions at once, as a step uses them. A probe would miss the relay.
    """
    firsts = [group.nodes.index(node) for node in dict.fromkeys(group.nodes)]
    pairs = list(zip(firsts, firsts[1:] + firsts[:1], strict=True))
    there, back = torch.zeros(2, PROBE_BYTES, dtype=torch.uint8, device="cpu")
    own = []
    for one, other in pairs:
        group.gather(None)  # so that all start together
        started = time.perf_counter()
        group.start_transfer(there, one, other)
        group.start_transfer(back, other, one)
        group.wait()
        own.append(time.perf_counter() - started)
    times = group.gather(own)
    seconds = {pair: max(times[rank][at] for rank in pair) for at, pair in enumerate(pairs)}
    return {group.nodes[rank]: PROBE_BYTES / min(seconds[pair] for pair in pairs if rank in pair) for rank in firsts}
