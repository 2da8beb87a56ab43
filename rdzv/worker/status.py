"""How this worker's last steps went, for `rdzv status`."""

import time
from collections import deque
from typing import NamedTuple

from rdzv.base.console import present_wait
from rdzv.membership.status import WorkerReport

STEPS_AVERAGED = 20


class _Commit(NamedTuple):
    time: float
    own_weight: float
    weight: float


class WorkerStatus:
    def __init__(self, run: str, steps: int) -> None:
        self.run = run
        self.steps = steps
        self._recent: deque[_Commit] = deque(maxlen=STEPS_AVERAGED)
        self._loss: float | None = None
        self._step = 0
        self._is_in_group = False
        self._has_stopped = False

    def joined(self, step: int) -> None:
        self._step, self._is_in_group = step, True

    def left(self) -> None:
        self._is_in_group = False
        self._recent.clear()

    def stopped(self, step: int) -> None:
        self._step, self._has_stopped = step, True

    def committed(self, step: int, loss: float | None, own_weight: float, weight: float) -> None:
        self._step, self._loss = step, loss
        self._recent.append(_Commit(time.monotonic(), own_weight, weight))

    def report(self, node: str) -> WorkerReport:
        """Safe from any thread."""
        recent = self._recent.copy()
        seconds = recent[-1].time - recent.popleft().time if recent else 0
        own = sum(each.own_weight for each in recent)
        return WorkerReport(
            node=node,
            run=self.run,
            step=self._step,
            steps=self.steps,
            loss=self._loss,
            seconds_per_step=seconds / len(recent) if recent else None,
            share=own / (sum(each.weight for each in recent) or 1),
            samples_per_second=own / seconds if seconds else 0,
            is_in_group=self._is_in_group,
            waiting=present_wait(),
            has_stopped=self._has_stopped,
        )
