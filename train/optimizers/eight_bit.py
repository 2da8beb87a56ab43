"""`optimizer=adamw_8bit`."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import torch

import rdzv


def adamw(parameters: Iterable[Any], **settings: Any) -> torch.optim.Optimizer:
    if not find_spec("bitsandbytes"):
        raise rdzv.RdzvError(
            "optimizer=adamw_8bit needs bitsandbytes: pip install bitsandbytes. On a Mac it takes macOS 14 or later."
        )
    from bitsandbytes.optim.adamw import AdamW8bit

    optimizer: torch.optim.Optimizer = AdamW8bit(parameters, **settings)  # type: ignore[no-untyped-call]
    if any(each.dtype == torch.float64 for group in optimizer.param_groups for each in group["params"]):
        raise rdzv.RdzvError("optimizer=adamw_8bit cannot update fp64 weights. Leave trainer.precision=fp64 out.")
    return optimizer
