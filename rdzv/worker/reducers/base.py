"""What the step machine asks of a reducer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from rdzv.base.errors import GenerationBroken, diverged
from rdzv.group.base import Group
from rdzv.health.watchdog import Watchdog
from rdzv.sync.buffers import BufferBackup
from rdzv.sync.scaling import LossScale
from rdzv.sync.speed.balance import Share
from rdzv.worker.checkpoints.state import State
from rdzv.worker.reports import Report
from rdzv.worker.step import Tally


class Sent(NamedTuple):
    norm: float  # of this worker's gradients
    details: Any  # for its report
    is_stale: bool = False


class Reducer(ABC):
    """Serves one group. For each step: `begin`, `send`, and then one of `finish`, `retry` and `interrupted`.

    A step with a `delay` has `finish_alone` in place of `finish`, and its reports are `heard_late`.
    """

    delay = 0
    """How many steps later the reports of the step that has begun are read."""

    def __init__(self, state: State, group: Group, scale: LossScale, watchdog: Watchdog) -> None:
        self.group = group
        self.scale = scale
        self.buffers = BufferBackup(state.model, state.first_buffer_shapes)
        self._watchdog = watchdog

    @abstractmethod
    def begin(self, number: int, is_evaluation: bool) -> Share:
        """Clear the gradients, and give this worker's share of the batch."""

    def during_last_backward(self) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    def send(self, tally: Tally) -> Sent:
        """Wait for this worker's device, and start whatever has to travel besides the report."""

    def distinct(self, reports: Sequence[Report]) -> Sequence[Report]:
        """The reports that between them count each sample once."""
        return reports

    @abstractmethod
    def own_weight(self, reports: Sequence[Report]) -> float:
        """How much of the batch was this worker's work."""

    @abstractmethod
    def finish(self, reports: Sequence[Report]) -> None:
        """The step is good. Unless it is an evaluation, put the mean gradients in place."""

    def finish_alone(self, own: Report) -> None:
        """This worker's own gradients are good. Make them means."""
        raise NotImplementedError

    def heard_late(self, number: int, reports: Sequence[Report], waited_seconds: float) -> None:
        raise NotImplementedError

    @abstractmethod
    def retry(self, reports: Sequence[Report]) -> None:
        """Some worker's gradient is no good, so all will run the step again."""

    @abstractmethod
    def interrupted(self, error: GenerationBroken) -> None:
        """A peer was lost. If this returns, `Step.commit` gives False."""

    def error_for_loss(self, what: str, reports: Sequence[Report]) -> Exception:
        """For a loss that is NaN or infinite."""
        return diverged(f"{what}.")
