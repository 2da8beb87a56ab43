"""Sending named tensors from one worker to the others. The receivers need not know their shapes."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch

from rdzv.group.base import Group

PIECE_BYTES = 32 << 20  # bounds what the sender needs beside its state, on its device and in pinned memory
ALIGNMENT = 16  # of the widest type


def broadcast_tensors(
    group: Group, source: int, tensors: Mapping[str, torch.Tensor] | None, extra: Any = None
) -> tuple[dict[str, torch.Tensor], Any]:
    """The source's tensors and JSON `extra`. The others get new host memory, so a broken transfer spoils nothing."""
    group = group.plain
    header = None
    if tensors is not None:
        header = [[(name, str(t.dtype).removeprefix("torch."), t.shape) for name, t in tensors.items()], extra]
    layout, extra = group.broadcast_value(header, source)
    layout = [(name, getattr(torch, dtype), torch.Size(shape)) for name, dtype, shape in layout]
    sizes = [shape.numel() * dtype.itemsize for _, dtype, shape in layout]
    *offsets, total = accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)

    if tensors is not None:
        parts = list(zip(offsets, sizes, tensors.values(), strict=True))
        for start in range(0, total, PIECE_BYTES):
            group.start_broadcast(_pack(parts, start, min(total, start + PIECE_BYTES)), source)
            group.wait()
        return dict(tensors), extra

    flat = torch.empty(total, dtype=torch.uint8, device="cpu")
    for start in range(0, total, PIECE_BYTES):
        group.start_broadcast(flat[start : start + PIECE_BYTES], source)
        group.wait()
    places = zip(layout, offsets, sizes, strict=True)
    return {name: flat[at : at + size].view(dtype).view(shape) for (name, dtype, shape), at, size in places}, extra


def _pack(parts: list[tuple[int, int, torch.Tensor]], start: int, end: int) -> torch.Tensor:
    """These bytes of the whole, on the device that has most of them."""
    inside = [(at, size, tensor) for at, size, tensor in parts if size and at < end and at + size > start]
    piece = torch.zeros(end - start, dtype=torch.uint8, device=max(inside, key=lambda part: part[1])[2].device)
    for at, size, tensor in inside:
        first, last = max(at, start), min(at + size, end)
        content = tensor.detach().contiguous().view(-1).view(torch.uint8)
        piece[first - start : last - start].copy_(content[first - at : last - at])
    return piece
