"""A step's one exchange: gradients, metrics, and the news on which all workers must act at the same step."""

import math
from collections import defaultdict
from dataclasses import dataclass
from enum import IntFlag, auto

import torch

from rdzv.checkpoint.snapshot import State
from rdzv.errors import GenerationBroken, RdzvError
from rdzv.group.base import Group
from rdzv.replica.step import Tally
from rdzv.sync.buffers import Buffers
from rdzv.sync.exact import ExactSync
from rdzv.sync.scaling import LossScale


class News(IntFlag):
    NONE = 0
    SAVE = auto()
    REGROUP = auto()
    HAS_SUCCESSOR = auto()
    LEAVING = auto()
    CAN_SHRINK_SCALE = auto()


@dataclass(frozen=True)
class Outcome:
    metrics: dict[str, float] | None  # None: fp16 overflowed, so the step must be run again
    news: list[News]  # by rank

    def anyone(self, news: News) -> bool:
        return any(each & news for each in self.news)

    def everyone(self, news: News) -> bool:
        return all(news in each for each in self.news)


class Reduction:
    def __init__(self, state: State, group: Group, scale: LossScale) -> None:
        self._state = state
        self._group = group
        self._scale = scale
        self._sync = ExactSync(group)
        self._buffers = Buffers(state.model)

    def begin(self) -> None:
        for parameter in self._state.trainable():
            parameter.grad = None
        self._buffers.remember()

    def roll_back(self) -> None:
        self._buffers.roll_back()

    def run(self, number: int, is_evaluation: bool, tally: Tally, news: News) -> Outcome:
        """Whatever goes wrong, the replica is left as `begin` found it."""
        try:
            outcome = self._exchange(number, is_evaluation, tally, news)
        except (GenerationBroken, RdzvError):
            self.roll_back()
            raise
        if outcome.metrics is None:
            self.roll_back()
        return outcome

    def _exchange(self, number: int, is_evaluation: bool, tally: Tally, news: News) -> Outcome:
        parameters = [] if is_evaluation else self._state.trainable()
        if parameters:
            self._sync.start(parameters, 1 / self._scale.value)
        has_gradient = sum(1 << index for index, each in enumerate(parameters) if each.grad is not None)
        news |= News.CAN_SHRINK_SCALE if self._scale.can_shrink else News.NONE
        reports = self._group.gather([tally.weight, tally.sums, f"{has_gradient:x}", self._buffers.changed(), news])
        weights, sums, masks, changed_buffers, all_news = zip(*reports, strict=True)
        self._buffers.follow_rank_zero(self._group, set().union(*changed_buffers))

        outcome = Outcome(_means(sums), [News(each) for each in all_news])
        if not parameters:
            return outcome
        for mask in masks:
            has_gradient |= int(mask, 16)
        self._sync.finish(parameters, [bool(has_gradient >> i & 1) for i in range(len(parameters))], sum(weights))

        assert outcome.metrics is not None
        if not math.isfinite(loss := outcome.metrics.get("loss", 0)):
            raise diverged(f"The loss turned {'NaN' if math.isnan(loss) else 'infinite'} at step {number}.")
        if not torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None]).isfinite():
            if not outcome.anyone(News.CAN_SHRINK_SCALE):
                raise diverged(f"The gradient turned NaN or infinite at step {number}.")
            self._scale.overflowed()
            return Outcome(None, outcome.news)
        self._scale.succeeded()
        return outcome


def _means(all_sums: tuple[dict[str, tuple[float, float]], ...]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for sums in all_sums:
        for name, (total, weight) in sums.items():
            totals[name] += total
            weights[name] += weight
    return {name: totals[name] / weights[name] for name in sorted(totals)}


def diverged(what: str) -> RdzvError:
    return RdzvError(
        f"{what} No checkpoint holds that step.\n"
        "Try a lower learning rate, a warm-up or gradient clipping, and check the data for NaN."
    )
