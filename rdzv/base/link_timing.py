"""Timing a link, whatever carries it: a socket, the hub, etcd or a group."""

import statistics
import time
import timeit
from collections.abc import Callable


def round_trip_seconds(call: Callable[[], object]) -> float:
    """The median of five calls, so that one which opens a connection does not count."""
    return statistics.median(timeit.repeat(call, number=1, repeat=5))


def bytes_per_second(read: Callable[[int], bytes], seconds: float) -> float:
    """Reads for so many seconds. The first third is left out, in which TCP gathers speed."""
    for span in (seconds / 3, 2 * seconds / 3):
        started, total = time.perf_counter(), 0
        while (piece := read(32 << 10)) and time.perf_counter() - started < span:
            total += len(piece)
    return (total + len(piece)) / (time.perf_counter() - started)
