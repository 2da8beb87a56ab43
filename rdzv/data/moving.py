"""Moving a batch of any structure to a device."""

import copy
from collections.abc import Mapping, MutableMapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def move_batch(batch: Any, device: torch.device, float_dtype: torch.dtype | None = None) -> Any:
    if isinstance(batch, torch.Tensor):
        dtype = float_dtype if batch.is_floating_point() else None
        if device.type == "cuda" and batch.is_cpu and batch.layout == torch.strided:
            return batch.pin_memory().to(device, dtype, non_blocking=True)  # from unpinned memory, the copy would wait
        return batch.to(device, dtype)
    move = partial(move_batch, device=device, float_dtype=float_dtype)
    if isinstance(batch, PackedSequence):
        data, sizes, *orders = batch
        return PackedSequence(move(data), sizes, *map(move, orders))  # sizes must stay on the CPU
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: move(value) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        items = map(move, batch)
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if is_dataclass(batch) and not isinstance(batch, type):
        return replace(batch, **{each.name: move(getattr(batch, each.name)) for each in fields(batch) if each.init})
    return batch.to(device) if hasattr(batch, "to") else batch
