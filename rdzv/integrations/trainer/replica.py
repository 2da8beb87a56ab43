"""A Replica whose evaluations come when a Trainer has them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from itertools import chain, count

from rdzv.base.paths import fit_for_a_run
from rdzv.formats.manifest import Position, Request
from rdzv.formats.snapshot import Stateful
from rdzv.worker.progress import RunProgress
from rdzv.worker.replica import Replica
from rdzv.worker.settings import Settings
from rdzv.worker.step import Step

finished_runs: list[str] = []  # of this process, as a script may call `train` again and again


class _Progress(RunProgress):
    def __init__(self, settings: Settings, is_scheduled: Callable[[int], bool]) -> None:
        super().__init__(settings)
        self._is_scheduled_by_trainer = is_scheduled

    def require_monitored(self, validation: dict[str, float]) -> None:
        """An evaluation may have nothing to do, and a callback may add the metric. Trainer does its own check."""

    def _is_scheduled(self, step: int, every: int) -> bool:
        return self._is_scheduled_by_trainer(step)


class TrainerReplica(Replica):
    def __init__(
        self, state: Mapping[str, Stateful], settings: Settings, is_scheduled: Callable[[int], bool], steps_done: int
    ) -> None:
        """`steps_done` are those of a checkpoint of Trainer's own, which counts only if the run has none."""
        self._is_scheduled = is_scheduled
        self._steps_done_before = steps_done
        self.samples = 1
        """Of the whole batch. A Trainer's losses are weighted already, so a step's weights add up to 1."""
        super().__init__(state, settings)
        self._earlier_runs = tuple(finished_runs)

    @property
    def is_running_dry(self) -> bool:
        return self._is_running_dry

    @property
    def granted(self) -> Request:
        return Request(self._progress.position.requests)

    def unwatched(self) -> AbstractContextManager[None]:
        """For callbacks, saves and evaluations, which may take any time."""
        return self._watchdog.paused()

    def _name_run(self) -> str:
        usual = super()._name_run()
        names = chain([usual], (fit_for_a_run(f"{usual},{number}") for number in count(2)))
        return next(name for name in names if name not in self._earlier_runs)

    def _conclude(self, was_complete: bool) -> None:
        super()._conclude(was_complete)
        finished_runs.append(self.run)

    def _new_progress(self) -> RunProgress:
        return _Progress(self._settings, self._is_scheduled)

    def _look_for_checkpoint(self) -> None:
        super()._look_for_checkpoint()
        if not self._healer.checkpoint:
            self._progress.position = Position(step=self._steps_done_before)

    def _record(self, step: Step, own_weight: float, weight: float) -> None:
        super()._record(step, own_weight * self.samples, weight * self.samples)
