"""Partitioning a chain of layers into one stage for each worker."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from math import inf
from typing import NamedTuple

from train.parallel.capacity import Capacity


class Cost(NamedTuple):
    """What one layer takes."""

    operations: float
    state_bytes: int
    activation_bytes: int  # for one micro-batch


def partition(costs: Sequence[Cost], workers: Sequence[Capacity]) -> list[range] | None:
    """The layers of each worker, such that the slowest stage is as fast as memory allows. None if they cannot fit.

    Activations are an estimate, so they never rule out a run. Any worker but the first may get no layer.
    """
    without_activations = [each._replace(activation_bytes=0) for each in costs]
    return _partition(costs, workers) or _partition(without_activations, workers)


def _partition(costs: Sequence[Cost], workers: Sequence[Capacity]) -> list[range] | None:
    operations, state, activations = (list(accumulate(column, initial=0)) for column in zip(*costs, strict=True))

    def seconds(rank: int, first: int, end: int) -> float:
        in_flight = len(workers) - rank  # micro-batches whose backward pass is still to come
        need = state[end] - state[first] + in_flight * (activations[end] - activations[first])
        return (operations[end] - operations[first]) / workers[rank].speed if need <= workers[rank].memory else inf

    @cache
    def best(rank: int, first: int) -> tuple[list[float], list[int]]:
        """For the workers from `rank` on: their stages' seconds, the slowest first, and where each stage ends."""
        if rank == len(workers) - 1:
            return [seconds(rank, first, len(costs))], [len(costs)]
        options = [(end, *best(rank + 1, end)) for end in range(max(1, first), len(costs) + 1)]
        return min(
            (sorted([seconds(rank, first, end), *rest], reverse=True), [end, *ends]) for end, rest, ends in options
        )

    times, ends = best(0, 0)
    return None if times[0] == inf else [range(*pair) for pair in pairwise([0, *ends])]
