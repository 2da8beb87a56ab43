"""A step's one exchange: gradients, metrics, and the news on which all workers must act at the same step."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any, NamedTuple

import torch

from rdzv.base.errors import Diverged, GenerationBroken, RdzvError
from rdzv.group.base import Group
from rdzv.sync.base import Exchange, Totals, dense_gradient
from rdzv.sync.buffers import Buffers
from rdzv.sync.modes import Mode
from rdzv.sync.scaling import LossScale
from rdzv.worker.checkpoints.state import State
from rdzv.worker.step import Tally


class StepFlags(IntFlag):
    NONE = 0
    SAVE = auto()
    REGROUP = auto()
    HAS_SUCCESSOR = auto()
    LEAVING = auto()
    AGAIN = auto()  # this worker's gradient is no good, but will be on another try
    DIVERGED = auto()
    SENDING = auto()  # this worker's part of a checkpoint is still on its way


class _Report(NamedTuple):
    weight: float
    sums: dict[str, tuple[float, float]]
    has_gradient: str  # a mask
    buffers: tuple[str, bool]
    news: int
    timing: Any


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float] | None  # None: the step must be run again
    news: list[StepFlags]  # by rank
    timings: list[Any]
    weight: float = 0  # of the whole batch

    def anyone(self, news: StepFlags) -> bool:
        return any(each & news for each in self.news)

    def everyone(self, news: StepFlags) -> bool:
        return all(news in each for each in self.news)

    def is_left_behind(self, rank: int) -> bool:
        """Whether this worker leaves, and some other does not."""
        return StepFlags.LEAVING in self.news[rank] and not self.everyone(StepFlags.LEAVING)


class Reduction:
    """For each step: `begin`, then `send`, which waits only for this worker's device, then `run`."""

    def __init__(self, state: State, group: Group, mode: Mode, scale: LossScale) -> None:
        self._state = state
        self._group = group
        self._mode = mode
        self._scale = scale
        self._buffers = Buffers(state.model, group)
        self._overlaps = True

    def begin(self, number: int, is_evaluation: bool) -> None:
        self.number, self.is_evaluation = number, is_evaluation
        self._exchange: Exchange | None = None
        for parameter in self._state.trainable():
            parameter.grad = None
        self._buffers.remember()

    def during_last_backward(self) -> AbstractContextManager[None]:
        return self.exchange.during_last_backward() if self._overlaps else nullcontext()

    @property
    def exchange(self) -> Exchange:
        """Made late, as a loop may freeze or thaw parameters once its step has begun."""
        if self._exchange is None and self.is_evaluation:
            self._exchange = Exchange([], 1)
        elif self._exchange is None:
            parameters, factor = self._state.trainable(), 1 / self._scale.value
            self._exchange = self._mode.exchange(self._group, parameters, factor, self.number)
        return self._exchange

    def send(self, tally: Tally) -> tuple[float, float]:
        """Gives the seconds that packing the gradients took, and those since the first of them left."""
        exchange = self.exchange
        gradients = [dense_gradient(each) for each in exchange.parameters]
        has_gradient = sum(1 << index for index, each in enumerate(gradients) if each is not None)
        norm = torch.nn.utils.get_total_norm([each for each in gradients if each is not None])
        started = time.perf_counter()
        exchange.send()
        packing = exchange.seconds_in_backward + time.perf_counter() - started
        self._group.flush()
        tally.settle()
        news = StepFlags.NONE
        if not norm.isfinite():
            news = StepFlags.AGAIN if self._scale.can_shrink else StepFlags.DIVERGED
            self._scale.overflowed()
        elif exchange.is_stale:
            news, self._overlaps = StepFlags.AGAIN, False
        self._own = _Report(tally.weight, tally.sums, f"{has_gradient:x}", self._buffers.send(), news, None)
        return packing, time.perf_counter() - (exchange.first_sent_at or time.perf_counter())

    def run(self, news: StepFlags, timing: Any) -> Outcome:
        """Whatever goes wrong, the replica is left as `begin` found it."""
        try:
            outcome = self._conclude(self._own._replace(news=self._own.news | news, timing=timing))
        except (GenerationBroken, RdzvError):
            self.roll_back()
            raise
        if outcome.metrics is None:
            self.roll_back()
        return outcome

    def roll_back(self) -> None:
        self._buffers.roll_back()

    def _conclude(self, own: _Report) -> Outcome:
        reports = [_Report(*each) for each in self._group.gather(own)]
        weights = [each.weight for each in reports]
        self._buffers.settle([each.buffers for each in reports], weights)
        metrics = means([each.sums for each in reports])
        outcome = Outcome(
            metrics, [StepFlags(each.news) for each in reports], [each.timing for each in reports], sum(weights)
        )
        if self.is_evaluation:
            return outcome

        if not math.isfinite(loss := metrics.get("loss", 0)):
            raise self._blame_for(loss, reports)
        if outcome.anyone(StepFlags.DIVERGED):
            raise diverged(f"The gradient turned NaN or infinite at step {self.number}.")
        if outcome.anyone(StepFlags.AGAIN):
            return Outcome(None, outcome.news, outcome.timings)
        has_gradient = 0
        for each in reports:
            has_gradient |= int(each.has_gradient, 16)
        used = [bool(has_gradient >> index & 1) for index in range(len(self.exchange.parameters))]
        self.exchange.finish(Totals(sum(weights), own.weight, used))
        self._mode.committed(own.weight, self.number)
        self._scale.succeeded()
        return outcome

    def _blame_for(self, loss: float, reports: list[_Report]) -> Exception:
        """No loss scale helps a forward pass that outgrows fp16. That stops the worker, but need not stop the run."""
        what = f"The loss turned {'NaN' if math.isnan(loss) else 'infinite'} at step {self.number}"
        ranks = [rank for rank, each in enumerate(reports) if not math.isfinite(each.sums.get("loss", [0])[0])]
        if not all(reports[rank].news & StepFlags.AGAIN for rank in ranks):
            return diverged(f"{what}.")
        if self._group.rank in ranks:
            return RdzvError(f"{what}. This worker's fp16 ends at 65504: try trainer.precision=fp32 here.")
        return GenerationBroken("a worker's loss overflowed in fp16")


def means(all_sums: Sequence[dict[str, tuple[float, float]]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for sums in all_sums:
        for name, (total, weight) in sums.items():
            totals[name] += total
            weights[name] += weight
    return {name: totals[name] / weights[name] for name in sorted(totals)}


def diverged(what: str) -> Diverged:
    return Diverged(
        f"{what} No checkpoint holds that step.\n"
        "Try a lower learning rate, a warm-up or gradient clipping, and check the data for NaN."
    )
