"""How far the run has come on this worker, and what comes next."""

from rdzv.formats.manifest import Position
from rdzv.worker.settings import Settings


class RunProgress:
    """A committed step moves `position` on by one. A heal or a checkpoint sets it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.position = Position()

    @property
    def evaluation_is_next(self) -> bool:
        return self._needs_evaluation(self.position)

    @property
    def is_at_end(self) -> bool:
        return self.ends_run(self.position)

    def ends_run(self, position: Position) -> bool:
        return position.step >= self._settings.steps and not self._needs_evaluation(position)

    def _needs_evaluation(self, position: Position) -> bool:
        every, step = self._settings.evaluate_every, position.step
        if every is None or step == 0 or position.validation is not None:
            return False
        return step % every == 0 or step >= self._settings.steps
