"""Where a group's time goes, averaged over some steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median_low
from typing import NamedTuple

from rdzv.sync.speed.balance import Pace, best_seconds


class Spent(NamedTuple):
    """One worker's seconds in one step."""

    pieces: int = 0
    compute: float = 0.0  # its micro-batches and its update
    packing: float = 0.0  # getting the gradients ready to leave
    exchange: float = 0.0  # waiting for slower workers, and then for the link
    ahead: float = 0.0  # how long its first gradients had been on their way by then
    merge: float = 0.0  # a step's part of the last merge of weights


@dataclass(frozen=True)
class Profile:
    names: Sequence[str]
    nodes: Sequence[str]
    paces: Sequence[Pace]
    steps: Sequence[Sequence[Spent]]  # by step, then by rank

    @property
    def pieces(self) -> int:
        return median_low(sum(each.pieces for each in step) for step in self.steps)

    @property
    def seconds(self) -> float:
        return fmean(each.compute + each.packing + each.exchange + each.merge for step in self.steps for each in step)

    @property
    def last_to_arrive(self) -> Spent:
        """It waits for nobody, so all of its exchange is the link's."""
        return _mean([min(step, key=lambda each: each.exchange) for step in self.steps])

    @property
    def sync_seconds(self) -> float:
        last = self.last_to_arrive
        return last.packing + last.exchange + last.merge

    def times_of(self, rank: int) -> dict[str, float]:
        own, link = _mean([step[rank] for step in self.steps]), self.last_to_arrive.exchange
        return {"compute": own.compute, "wait": own.exchange - link, "sync": own.packing + link + own.merge}

    def pieces_of(self, rank: int) -> float:
        return fmean(step[rank].pieces for step in self.steps)

    @property
    def alone(self) -> dict[str, float]:
        """For each node, the seconds that a step would take on it alone."""
        by_node = {
            node: [pace for pace, at in zip(self.paces, self.nodes, strict=True) if at == node] for node in self.nodes
        }
        return {self.name_of(node): best_seconds(paces, self.pieces) for node, paces in by_node.items()}

    def name_of(self, node: str) -> str:
        return self.names[self.nodes.index(node)].removesuffix("/0")

    @property
    def speedup(self) -> float:
        return min(self.alone.values()) / self.seconds

    @property
    def ideal_speedup(self) -> float:
        return min(self.alone.values()) * sum(1 / seconds for seconds in self.alone.values())


def _mean(spent: Sequence[Spent]) -> Spent:
    return Spent(0, *map(fmean, list(zip(*spent, strict=True))[1:]))
