"""How far the run has come on this worker, and what comes next."""

from collections.abc import Collection

from rdzv.base.errors import RdzvError
from rdzv.data.bad_samples import BadSamples
from rdzv.formats.manifest import Monitor, Position, Request
from rdzv.worker.settings import Settings

BRING_AN_EVALUATION = Request.EVALUATE | Request.END_EPOCH | Request.STOP


class RunProgress:
    """A committed step moves `position` on by one. A heal or a checkpoint sets it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._monitor = Monitor(metric=settings.monitor, mode=settings.monitor_mode)
        self.position = Position()

    @property
    def evaluation_is_next(self) -> bool:
        return self._needs_evaluation(self.position)

    @property
    def is_at_end(self) -> bool:
        return self.ends_run(self.position)

    def ends_run(self, position: Position) -> bool:
        if position.is_out_of_patience(self._settings.patience) and position.monitor == self._monitor:
            return True
        if position.has_stopped:
            return True
        return position.step >= self._settings.steps and not self._needs_evaluation(position)

    def bad_samples(self) -> BadSamples:
        """For a new step to add to."""
        return BadSamples(self._settings.skip_bad_samples, self.position.bad_samples)

    def advance(self, validation: dict[str, float] | None) -> None:
        """By one step or, given its metrics, by an evaluation."""
        if validation is None:
            self.position = self.position.after_step()
        else:
            self.position = self.position.after_evaluation(validation, self._monitor)

    def grant(self, requests: int) -> None:
        if requests:
            self.position = self.position.model_copy(update={"requests": self.position.requests | requests})

    def skip(self, newly_skipped: Collection[str]) -> None:
        if newly_skipped:
            skipped = tuple(sorted({*self.position.bad_samples, *newly_skipped}))
            self.position = self.position.model_copy(update={"bad_samples": skipped})

    def require_monitored(self, validation: dict[str, float]) -> None:
        metric = self._monitor.metric
        if metric not in validation and (metric != "loss" or self._settings.patience):
            names = ", ".join(f"val/{name}" for name in validation) or "no metric"
            raise RdzvError(
                f"The run is to monitor val/{metric}, but its evaluation gives {names}. "
                "Change trainer.monitor, and the run resumes."
            )

    def _needs_evaluation(self, position: Position) -> bool:
        every, step = self._settings.evaluate_every, position.step
        if every is None or step == 0 or position.validation is not None:
            return False
        is_requested = position.requests and position.requests & BRING_AN_EVALUATION
        return bool(is_requested) or step >= self._settings.steps or self._is_scheduled(step, every)

    def _is_scheduled(self, step: int, every: int) -> bool:
        return step % every == 0
