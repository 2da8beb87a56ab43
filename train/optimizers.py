"""The optimizer, with its schedule and its clipping."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

import rdzv
from train.config import Config, Target
from train.targets import build

# Not SGD, whose fused form fails on a parameter that gets its first gradient later than the others.
FUSABLE = ("torch.optim.Adam", "torch.optim.AdamW")


class Updater:
    def __init__(
        self, config: Config, model: nn.Module, parameters: Iterable[Any], steps: int, clips: bool = True
    ) -> None:
        kernel = {"fused": True} if _can_fuse(config.optimizer, model) else {}
        self.optimizer = build_optimizer(config.optimizer | kernel, parameters)
        self._schedule: Callable[[int, int], float] = build("schedule", config.schedule)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._clip_norm = config.trainer.clip_norm if clips else None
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


def build_optimizer(target: Target, parameters: Iterable[Any]) -> torch.optim.Optimizer:
    try:
        optimizer: torch.optim.Optimizer = build("optimizer", target, parameters)
    except (ValueError, TypeError) as error:  # how torch's optimizers refuse a value
        given = ", ".join(f"{key}={value}" for key, value in target.items() if key not in ("_target_", "fused"))
        raise rdzv.RdzvError(f"The optimizer refuses its settings ({given}): {error}") from error
    return optimizer


def _can_fuse(target: Target, model: nn.Module) -> bool:
    """One kernel for the whole update, unless the user has chosen."""
    if target.get("_target_") not in FUSABLE or {"fused", "foreach"} & target.keys():
        return False
    held = [each for each in model.parameters() if not each.is_meta]
    return all(each.is_floating_point() and each.device.type in ("cpu", "cuda", "mps") for each in held)
