"""The reducer of a Team. torch's own engines have summed the gradients already, so it only scales them."""

import math
from collections.abc import Sequence

import torch

from rdzv.base.errors import GenerationBroken
from rdzv.group.base import Group
from rdzv.health.watchdog import Watchdog
from rdzv.sync.scaling import LossScale
from rdzv.sync.speed.balance import Pace, Share
from rdzv.worker.checkpoints.shards import Shards, local, shard_dim
from rdzv.worker.reducers.base import Reducer, Sent
from rdzv.worker.reports import Report
from rdzv.worker.step import Tally


class ShardedReducer(Reducer):
    def __init__(
        self, state: Shards, group: Group, watchdog: Watchdog, *, wants_loss_scale: bool, same_samples: bool
    ) -> None:
        unsharded = [name for name, parameter in state.held().items() if shard_dim(parameter) is None]
        wishes, holdings = zip(*group.gather([wants_loss_scale, unsharded]), strict=True)
        # Gradients pass from worker to worker while they are scaled, so all have one scale.
        super().__init__(state, group, LossScale(any(wishes)), watchdog)
        self._state = state
        self._same_samples = same_samples
        self._counted_elsewhere = {name for holding in holdings[: group.rank] for name in holding}
        self.norm = 0.0

    def begin(self, number: int, is_evaluation: bool) -> Share:
        self._is_evaluation = is_evaluation
        self._clear_gradients()
        return Share(self.group.rank, (Pace(1),) * self.group.size)

    def send(self, tally: Tally) -> Sent:
        self._watchdog.made_progress()  # an engine may run its passes without `Step.backward`
        self._watchdog.begin(None)  # the device may still be waiting for other workers
        tally.settle()
        gradients = self._gradients()
        counted = [each for name, each in gradients.items() if name not in self._counted_elsewhere and each.numel()]
        norm = float(torch.nn.utils.get_total_norm(counted))
        return Sent(norm, details=norm)

    def distinct(self, reports: Sequence[Report]) -> Sequence[Report]:
        return reports[:1] if self._same_samples else reports

    def own_weight(self, reports: Sequence[Report]) -> float:
        """Every sample passes through every worker, so all get an equal share."""
        return self._weight(reports) / self.group.size

    def finish(self, reports: Sequence[Report]) -> None:
        if self._is_evaluation:
            return
        if not (weight := self._weight(reports)):
            self._clear_gradients()  # no gradient is not a zero gradient
        self.norm = math.hypot(*(each.details for each in reports))
        self._multiply(1 / (self.scale.value * (weight or 1)))

    def retry(self, reports: Sequence[Report]) -> None:
        self.scale.overflowed()

    def interrupted(self, error: GenerationBroken) -> None:
        """The job cannot go on without the lost worker's part of the model."""
        raise error

    def clip(self, most_norm: float) -> None:
        """As torch's `clip_grad_norm_` does."""
        if (factor := most_norm / (self.norm + 1e-6)) < 1:
            self._multiply(factor)

    def _weight(self, reports: Sequence[Report]) -> float:
        return sum(each.weight for each in self.distinct(reports))

    def _multiply(self, factor: float) -> None:
        for gradient in self._gradients().values():
            gradient.mul_(factor)
        self.norm *= factor

    def _clear_gradients(self) -> None:
        for parameter in self._state.held().values():
            parameter.grad = None

    def _gradients(self) -> dict[str, torch.Tensor]:
        return {name: local(each.grad) for name, each in self._state.held().items() if each.grad is not None}
