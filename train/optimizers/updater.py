"""One update of the weights: the schedule, the clipping and the optimizer's step."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

import rdzv
from train.optimizers.building import build_optimizer, can_fuse
from train.preparation.run_setup import RunSetup
from train.targets import build


class Updater:
    def __init__(self, setup: RunSetup, model: nn.Module) -> None:
        config = setup.config
        kernel = {"fused": True} if can_fuse(config.optimizer, model) else {}
        self.optimizer = build_optimizer(config.optimizer | kernel, setup.task.parameter_groups(model))
        self._schedule: Callable[[int, int], float] = build("schedule", config.schedule)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._clip_norm = config.trainer.clip_norm
        self._steps = setup.steps

    @property
    def state(self) -> dict[str, rdzv.Stateful]:
        return {"optimizer": self.optimizer}

    def prepare(self, step: int) -> None:
        """Before the passes of `step`. It comes again if the step does."""

    def evaluation_weights(self) -> AbstractContextManager[None]:
        return nullcontext()

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        """After an evaluation's commit."""

    def update(self, step: int) -> dict[str, float]:
        """Apply the gradients of `step`. Returns what to log."""
        groups = self.optimizer.param_groups
        for group, peak in zip(groups, self._peak_rates, strict=True):
            group["lr"] = peak * self._schedule(step, self._steps)
        if self._clip_norm is not None:
            self.clip(self._clip_norm)
        self.optimizer.step()
        return {"train/lr": float(groups[0]["lr"])}

    def clip(self, max_norm: float) -> None:
        parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        torch.nn.utils.clip_grad_norm_(parameters, max_norm)
