"""The optimizer that the settings name."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

import rdzv
from train.config import Target
from train.optimizers.groups import RULES
from train.targets import build, find

# Not SGD, whose fused form fails on a parameter that gets its first gradient later than the others.
FUSABLE = ("torch.optim.Adam", "torch.optim.AdamW")


def build_optimizer(target: Target, parameters: Iterable[Any], model: nn.Module) -> torch.optim.Optimizer:
    """One that requires an argument `model` is given the model."""
    target = {key: value for key, value in target.items() if key != RULES}
    argument = inspect.signature(find("optimizer", target)).parameters.get("model")
    takes_model = argument is not None and argument.default is argument.empty and "model" not in target
    try:
        optimizer: torch.optim.Optimizer = build(
            "optimizer", target, parameters, **({"model": model} if takes_model else {})
        )
    except (ValueError, TypeError) as error:  # how torch's optimizers refuse a value
        given = ", ".join(f"{key}={value}" for key, value in target.items() if key not in ("_target_", "fused"))
        hint = " optimizer=muon gives the others to AdamW." if target["_target_"] == "torch.optim.Muon" else ""
        raise rdzv.RdzvError(f"The optimizer refuses its settings ({given}): {error}{hint}") from error
    try:
        inspect.signature(optimizer.step).bind()
    except TypeError:
        raise _needs_a_closure(optimizer) from None
    if is_schedule_free(optimizer):
        optimizer.train()  # type: ignore[attr-defined]
    return optimizer


def take_step(optimizer: torch.optim.Optimizer) -> None:
    try:
        optimizer.step()
    except (AssertionError, RuntimeError, ValueError) as error:
        if "closure" not in str(error).lower():  # some, such as SAM, need one that they declare optional
            raise
        raise _needs_a_closure(optimizer) from error


def _needs_a_closure(optimizer: torch.optim.Optimizer) -> rdzv.RdzvError:
    return rdzv.RdzvError(
        f"Optimizers that need a closure, such as {type(optimizer).__name__}, are not supported, "
        "because a step computes its gradient only once. Choose another optimizer."
    )


def is_schedule_free(optimizer: torch.optim.Optimizer) -> bool:
    """Such an optimizer trains on one set of weights, and its `eval` puts another into the model."""
    return all(callable(getattr(optimizer, method, None)) for method in ("train", "eval"))


def can_fuse(target: Target, model: nn.Module) -> bool:
    """Whether one kernel can do the whole update. The user's own `fused` or `foreach` wins."""
    if target.get("_target_") not in FUSABLE or {"fused", "foreach"} & target.keys():
        return False
    held = [each for each in model.parameters() if not each.is_meta]
    return all(each.is_floating_point() and each.device.type in ("cpu", "cuda", "mps") for each in held)
