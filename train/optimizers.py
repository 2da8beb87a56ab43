"""The optimizer, with its schedule and its clipping."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

import rdzv
from train.config import Config
from train.targets import build


class Updater:
    def __init__(self, config: Config, parameters: Iterable[Any], steps: int) -> None:
        try:
            self.optimizer: torch.optim.Optimizer = build("optimizer", config.optimizer, parameters)
        except (ValueError, TypeError) as error:  # how torch's optimizers refuse a value
            given = ", ".join(f"{key}={value}" for key, value in config.optimizer.items() if key != "_target_")
            raise rdzv.RdzvError(f"The optimizer refuses its settings ({given}): {error}") from error
        self._schedule: Callable[[int, int], float] = build("schedule", config.schedule)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._clip_norm = config.trainer.clip_norm
        self._steps = steps

    def update(self, step: int) -> float:
        """Apply the gradients of `step`. Returns the learning rate that it used."""
        groups = self.optimizer.param_groups
        for group, peak in zip(groups, self._peak_rates, strict=True):
            group["lr"] = peak * self._schedule(step, self._steps)
        if self._clip_norm is not None:
            torch.nn.utils.clip_grad_norm_([each for group in groups for each in group["params"]], self._clip_norm)
        self.optimizer.step()
        return float(groups[0]["lr"])
