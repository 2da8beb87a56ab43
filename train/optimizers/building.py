"""The optimizer that the settings name."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

import rdzv
from train.config import Target
from train.targets import build

# Not SGD, whose fused form fails on a parameter that gets its first gradient later than the others.
FUSABLE = ("torch.optim.Adam", "torch.optim.AdamW")


def build_optimizer(target: Target, parameters: Iterable[Any]) -> torch.optim.Optimizer:
    try:
        optimizer: torch.optim.Optimizer = build("optimizer", target, parameters)
    except (ValueError, TypeError) as error:  # how torch's optimizers refuse a value
        given = ", ".join(f"{key}={value}" for key, value in target.items() if key not in ("_target_", "fused"))
        raise rdzv.RdzvError(f"The optimizer refuses its settings ({given}): {error}") from error
    return optimizer


def can_fuse(target: Target, model: nn.Module) -> bool:
    """Whether one kernel can do the whole update. The user's own `fused` or `foreach` wins."""
    if target.get("_target_") not in FUSABLE or {"fused", "foreach"} & target.keys():
        return False
    held = [each for each in model.parameters() if not each.is_meta]
    return all(each.is_floating_point() and each.device.type in ("cpu", "cuda", "mps") for each in held)
