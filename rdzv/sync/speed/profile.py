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
    packing: float = 0.0  # preparing the gradients for sending
    exchange: float = 0.0  # waiting for slower workers, and then for the link
    ahead: float = 0.0  # how long it had been sending by the time that it began to wait
    merge: float = 0.0  # the last merge of weights, spread over the steps between two merges

    @property
    def seconds(self) -> float:
        return self.compute + self.packing + self.exchange + self.merge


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
        return fmean(each.seconds for step in self.steps for each in step)

    @property
    def last_to_arrive(self) -> Spent:
        """The times of each step's last worker. It waits for nobody, so its exchange shows what the link takes."""
        return _mean([min(step, key=lambda each: each.exchange) for step in self.steps])

    @property
    def sync_seconds(self) -> float:
        last = self.last_to_arrive
        return last.packing + last.exchange + last.merge

    def times_of(self, rank: int) -> dict[str, float]:
        own, link = _mean([step[rank] for step in self.steps]), self.last_to_arrive.exchange
        return {"compute": own.compute, "wait": own.exchange - link, "sync": own.packing + link + own.merge}

    def share_of(self, rank: int) -> float:
        return sum(step[rank].pieces for step in self.steps) / sum(each.pieces for step in self.steps for each in step)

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
    return Spent(
        compute=fmean(each.compute for each in spent),
        packing=fmean(each.packing for each in spent),
        exchange=fmean(each.exchange for each in spent),
        ahead=fmean(each.ahead for each in spent),
        merge=fmean(each.merge for each in spent),
    )
