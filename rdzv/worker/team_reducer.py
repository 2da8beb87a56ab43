"""Ending a step whose gradients torch's own engines have summed already. Only the totals are left to exchange."""

import math
from typing import NamedTuple

import torch

from rdzv.group.base import Group
from rdzv.sync.scaling import LossScale
from rdzv.worker.checkpoints.shards import Shards, cut_of, local
from rdzv.worker.replica_reducer import Outcome, StepFlags, diverged, means
from rdzv.worker.step import Tally


class _Report(NamedTuple):
    weight: float
    sums: dict[str, tuple[float, float]]
    norm: float
    news: int


class ShardedSteps:
    def __init__(self, state: Shards, group: Group, wants_loss_scale: bool, same_samples: bool) -> None:
        self._state = state
        self._group = group
        self._same_samples = same_samples
        uncut = [name for name, parameter in state.held().items() if cut_of(parameter) is None]
        wishes, holdings = zip(*group.gather([wants_loss_scale, uncut]), strict=True)
        # Gradients pass from worker to worker while they are scaled, so all have one scale.
        self.scale = LossScale(any(wishes))
        self._counted_elsewhere = {name for holding in holdings[: group.rank] for name in holding}
        self._norm = 0.0

    def begin(self) -> None:
        for parameter in self._state.held().values():
            parameter.grad = None

    def end(self, number: int, is_evaluation: bool, tally: Tally, news: StepFlags) -> Outcome:
        tally.settle()
        gradients = self._gradients()
        counted = [each for name, each in gradients.items() if name not in self._counted_elsewhere and each.numel()]
        own = _Report(tally.weight, tally.sums, float(torch.nn.utils.get_total_norm(counted)), news)
        reports = [_Report(*each) for each in self._group.gather(own)]
        distinct = reports[:1] if self._same_samples else reports
        metrics, weight = means([each.sums for each in distinct]), sum(each.weight for each in distinct)
        outcome = Outcome(metrics, [StepFlags(each.news) for each in reports], [], weight)
        if is_evaluation:
            return outcome
        if not math.isfinite(loss := metrics.get("loss", 0)):
            raise diverged(f"The loss turned {'NaN' if math.isnan(loss) else 'infinite'} at step {number}.")
        if not math.isfinite(norm := math.hypot(*(each.norm for each in reports))):
            if not self.scale.can_shrink:
                raise diverged(f"The gradient turned NaN or infinite at step {number}.")
            self.scale.overflowed()
            return Outcome(None, outcome.news, [])
        if not weight:
            self.begin()  # no gradient is not a zero gradient
        factor = 1 / (self.scale.value * (weight or 1))
        self._multiply(factor)
        self._norm = norm * factor
        self.scale.succeeded()
        return outcome

    def clip(self, most_norm: float) -> None:
        """As torch's `clip_grad_norm_` does."""
        if (factor := most_norm / (self._norm + 1e-6)) < 1:
            self._multiply(factor)
            self._norm *= factor

    def _multiply(self, factor: float) -> None:
        for gradient in self._gradients().values():
            gradient.mul_(factor)

    def _gradients(self) -> dict[str, torch.Tensor]:
        return {name: local(each.grad) for name, each in self._state.held().items() if each.grad is not None}
