"""What each worker tells the others at the end of a step. All hear the same reports, so all decide alike."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any, NamedTuple


class StepFlags(IntFlag):
    NONE = 0
    SAVE = auto()
    REGROUP = auto()
    HAS_SUCCESSOR = auto()  # a group with newcomers has formed behind the present one
    LEAVING = auto()
    REPEAT = auto()  # this worker needs another try, as when a gradient changed after it had been sent
    DIVERGED = auto()
    UPLOADING = auto()  # this worker's last checkpoint is still on its way
    OVERFLOWED = auto()  # in fp16; a smaller loss scale may help
    HAS_ROWS = auto()  # of `PerSample` metrics, which follow the report


class Report(NamedTuple):
    weight: float  # samples or tokens
    sums: dict[str, tuple[float, float]]  # for each metric, its weighted sum and the weight behind it
    flags: int
    details: Any  # JSON, for the other workers' reducers
    bad_samples: dict[str, str]  # by name, why this worker left each out
    stream_place: str
    requests: int = 0  # each `Request` that this worker has


NO_REPORT = Report(0, {}, StepFlags.NONE, None, {}, "")
_ONLY_INFORM = StepFlags.UPLOADING | StepFlags.HAS_ROWS | StepFlags.HAS_SUCCESSOR


@dataclass(frozen=True)
class Outcome:
    flags: list[StepFlags]  # by rank
    metrics: dict[str, float] | None = None  # None: the step must be run again
    is_own_repeat: bool = False  # only this worker runs it again, so it must start nothing that takes the others
    requests: int = 0  # of all workers

    def anyone(self, flags: StepFlags) -> bool:
        return any(each & flags for each in self.flags)

    def everyone(self, flags: StepFlags) -> bool:
        return all(flags in each for each in self.flags)

    @property
    def disbands(self) -> bool:
        """Whether the group ends here, with no successor."""
        return self.anyone(StepFlags.REGROUP | StepFlags.LEAVING)

    @property
    def has_successor(self) -> bool:
        return self.everyone(StepFlags.HAS_SUCCESSOR)

    @property
    def needs_everyone(self) -> bool:
        """Whether the flags ask for something that all workers do together, between two steps."""
        return self.anyone(~_ONLY_INFORM) or self.has_successor or bool(self.requests)

    def others_go_on_without(self, rank: int) -> bool:
        return StepFlags.LEAVING in self.flags[rank] and not self.everyone(StepFlags.LEAVING)


def mean_metrics(reports: Sequence[Report]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for report in reports:
        for name, (total, weight) in report.sums.items():
            totals[name] += total
            weights[name] += weight
    return {name: totals[name] / weights[name] for name in sorted(totals)}
