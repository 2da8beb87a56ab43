"""Timing a worker before it trains. The loop gets a part of the next step, whose commit fails, as after a fault."""

import math
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median_low

from rdzv.base.errors import GenerationBroken
from rdzv.group.base import Alone
from rdzv.health.watchdog import Watchdog
from rdzv.sync.scaling import LossScale
from rdzv.sync.speed.balance import Share
from rdzv.worker.checkpoints.state import State
from rdzv.worker.reducers.base import Reducer, Sent
from rdzv.worker.reports import Report
from rdzv.worker.step import Step, Tally
from rdzv.worker.step_machine import StepMachine

LONG_ENOUGH_SECONDS = 0.15  # of a pass, for its fixed costs not to count
MOST_TIMED_PASSES = 5


@dataclass(frozen=True)
class _FirstPieces(Share):
    count: int = 1
    asked: list[int] = field(default_factory=list, compare=False)

    def __call__(self, pieces: int) -> range:
        self.asked.append(pieces)
        return range(min(self.count, pieces))


class DryRun(Reducer):
    """A reducer that lets no step count."""

    def __init__(self, state: State, scale: LossScale, watchdog: Watchdog, by_samples: bool) -> None:
        super().__init__(state, Alone(), scale, watchdog)
        self._state = state
        self._share = _FirstPieces(by_samples=by_samples)
        self.pieces = 0  # of the whole batch; 0 if the loop does not ask for its share
        self.batch_seconds = 0.0
        self.busy_seconds = 0.0  # of the passes after the first, which may have compiled the model

    def steps(self, machine: StepMachine) -> Iterator[Step]:
        """The first pass only warms up. The next ones grow until they are long enough to time."""
        yield from self._pass(machine, 1)
        if not (pieces := next(iter(self._share.asked), 0)):
            return
        count, times = 1, list[float]()
        while sum(times) < LONG_ENOUGH_SECONDS and len(times) < MOST_TIMED_PASSES:
            seconds = yield from self._pass(machine, count)
            self.busy_seconds += seconds
            if count < pieces and seconds < LONG_ENOUGH_SECONDS / 2:
                count = min(pieces, math.ceil(count * LONG_ENOUGH_SECONDS / seconds))
            else:
                times.append(seconds)
        self.pieces, self.batch_seconds = pieces, median_low(times) * pieces / count

    def begin(self, number: int, is_evaluation: bool) -> Share:
        self._clear_gradients()
        return self._share

    def send(self, tally: Tally) -> Sent:
        tally.settle()
        return Sent(norm=0, details=None, is_stale=True)

    def own_weight(self, reports: Sequence[Report]) -> float:
        raise NotImplementedError

    def finish(self, reports: Sequence[Report]) -> None:
        raise NotImplementedError

    def retry(self, reports: Sequence[Report]) -> None:
        self._clear_gradients()

    def interrupted(self, error: GenerationBroken) -> None:
        """It has no peer to lose."""

    def _pass(self, machine: StepMachine, count: int) -> Generator[Step, None, float]:
        self._share = _FirstPieces(by_samples=self._share.by_samples, count=count)
        step, started = machine.begin(), time.perf_counter()
        yield step
        machine.end()
        return time.perf_counter() - started - step.loading.missed_seconds

    def _clear_gradients(self) -> None:
        for parameter in self._state.trainable():
            parameter.grad = None
