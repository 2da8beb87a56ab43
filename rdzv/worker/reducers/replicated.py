"""The reducer of a Replica. Every worker holds the whole model, and the sync mode sums their gradients."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from rdzv.base.errors import GenerationBroken, RdzvError
from rdzv.group.base import Group
from rdzv.health.watchdog import Watchdog
from rdzv.sync.base import Exchange, Totals
from rdzv.sync.buffers import BufferSync
from rdzv.sync.modes import Mode
from rdzv.sync.norm import own_norm
from rdzv.sync.scaling import LossScale
from rdzv.sync.speed.balance import Share
from rdzv.sync.speed.step_timer import StepTimer
from rdzv.worker.checkpoints.state import State
from rdzv.worker.reducers.base import Reducer, Sent
from rdzv.worker.reports import Report, StepFlags
from rdzv.worker.step import Tally


class _Details(NamedTuple):
    has_gradient: str  # a bit for each parameter, in hex
    buffers: tuple[str, bool]
    timing: Any


class ReplicatedReducer(Reducer):
    def __init__(
        self, state: State, group: Group, scale: LossScale, watchdog: Watchdog, mode: Mode, timer: StepTimer
    ) -> None:
        super().__init__(state, group, scale, watchdog)
        self._state = state
        self._mode = mode
        self._timer = timer
        self._buffer_sync = BufferSync(self.buffers, group)
        self._overlaps = True  # whether gradients may leave during the last backward pass
        self._has_trained = False
        mode.track_buffers(self.buffers)

    def begin(self, number: int, is_evaluation: bool) -> Share:
        share = self._timer.begin(is_evaluation)
        self._number, self._is_evaluation = number, is_evaluation
        # A group's first step is waited for, so that every step has metrics and timings of the whole batch to go by.
        may_be_late = self._has_trained and not is_evaluation and self.group.size > 1
        self.delay = self._mode.delay(number) if may_be_late else 0
        self._started_exchange: Exchange | None = None
        for parameter in self._state.trainable():
            parameter.grad = None
        return share

    def during_last_backward(self) -> AbstractContextManager[None]:
        return self._exchange.during_last_backward() if self._overlaps else nullcontext()

    def send(self, tally: Tally) -> Sent:
        self._watchdog.begin("waiting for its device" if tally.weight else None)  # a GPU runs behind the code
        exchange = self._exchange
        gradients = exchange.gradients()
        has_gradient = sum(1 << index for index, each in enumerate(gradients) if each is not None)
        norm = own_norm([each for each in gradients if each is not None])
        started = time.perf_counter()
        exchange.send()
        packing_seconds = exchange.seconds_in_backward + time.perf_counter() - started
        self.group.flush()
        tally.settle()
        buffers, settled_norm = ("0", False) if self.delay else self._buffer_sync.send(), float(norm)
        self._watchdog.made_progress()
        if exchange.is_stale:
            self._overlaps = False

        head_start = time.perf_counter() - exchange.first_sent_at if exchange.first_sent_at else 0.0
        timing = self._timer.computed(tally.pieces, packing_seconds, head_start)
        return Sent(settled_norm, _Details(f"{has_gradient:x}", buffers, timing), exchange.is_stale)

    def own_weight(self, reports: Sequence[Report]) -> float:
        return reports[self.group.rank].weight

    def finish(self, reports: Sequence[Report]) -> None:
        details, weights = _details_of(reports), [each.weight for each in reports]
        self._buffer_sync.settle([each.buffers for each in details], weights)
        if not self._is_evaluation:
            self._finish_exchange(details, sum(weights), self.own_weight(reports))
        self._timer.exchanged()
        self._timer.heard(self._number, [each.timing for each in details])

    def finish_alone(self, own: Report) -> None:
        self._finish_exchange([own.details], own.weight, own.weight)
        self._timer.exchanged()

    def heard_late(self, number: int, reports: Sequence[Report], waited_seconds: float) -> None:
        self._timer.waited(waited_seconds)
        self._timer.heard(number, [each.timing for each in _details_of(reports)])

    def retry(self, reports: Sequence[Report]) -> None:
        if reports[self.group.rank].flags & StepFlags.OVERFLOWED:  # each worker has a scale of its own
            self.scale.overflowed()
        self._timer.failed()

    def interrupted(self, error: GenerationBroken) -> None:
        self._timer.failed()

    def error_for_loss(self, what: str, reports: Sequence[Report]) -> Exception:
        """No loss scale helps a forward pass that outgrows fp16. That stops the worker, but need not stop the run."""
        ranks = [rank for rank, each in enumerate(reports) if not math.isfinite(each.sums.get("loss", [0])[0])]
        if not all(reports[rank].flags & StepFlags.OVERFLOWED for rank in ranks):
            return super().error_for_loss(what, reports)
        if self.group.rank in ranks:
            return RdzvError(f"{what}. This worker's fp16 ends at 65504: try trainer.precision=fp32 here.")
        return GenerationBroken("a worker's loss overflowed in fp16")

    def _finish_exchange(self, details: Sequence[_Details], weight: float, own_weight: float) -> None:
        has_gradient = 0
        for each in details:
            has_gradient |= int(each.has_gradient, 16)
        used = [bool(has_gradient >> index & 1) for index in range(len(self._exchange.parameters))]
        self._exchange.finish(Totals(weight, own_weight, used))
        self._mode.committed(self.group, own_weight, self._number)
        self._has_trained = True

    @property
    def _exchange(self) -> Exchange:
        """Made at its first use, as a loop may freeze or thaw parameters once its step has begun."""
        if self._started_exchange is None and self._is_evaluation:
            self._started_exchange = Exchange([], 1)
        elif self._started_exchange is None:
            parameters, factor = self._state.trainable(), 1 / self.scale.value
            self._started_exchange = self._mode.exchange_keeping_sparse(
                self.group, parameters, self._state.sparse(), factor, self._number
            )
        return self._started_exchange


def _details_of(reports: Sequence[Report]) -> list[_Details]:
    return [_Details(*each.details) for each in reports]
