"""Sending named tensors from one worker to the others, as bytes."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch

from rdzv.group.base import Group

PIECE_BYTES = 32 << 20  # limits the sender's extra memory, on its device and pinned
ALIGNMENT = 16  # of the widest type


class PackedTensors:
    """Tensors laid end to end. A receiver's tensors only give the shapes: the values arrive in new host memory."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors
        sizes = (-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for tensor in tensors.values())
        *self._offsets, self.size = accumulate(sizes, initial=0)
        self._flat: torch.Tensor | None = None

    def start(self, group: Group, source: int, first: int = 0, most_bytes: int | None = None) -> None:
        end = self.size if most_bytes is None else min(self.size, first + most_bytes)
        if end > first:
            piece = self._pack(first, end) if group.rank == source else self._received()[first:end]
            group.plain.start_broadcast(piece, source)

    def open(self) -> dict[str, torch.Tensor]:
        return {
            name: self._received()[at : at + like.nbytes].view(like.dtype).view(like.shape)
            for (name, like), at in zip(self._tensors.items(), self._offsets, strict=True)
        }

    def _received(self) -> torch.Tensor:
        if self._flat is None:
            self._flat = torch.empty(self.size, dtype=torch.uint8, device="cpu")
        return self._flat

    def _pack(self, start: int, end: int) -> torch.Tensor:
        """The bytes from `start` to `end`, on the device of the largest tensor among them."""
        placed = zip(self._offsets, self._tensors.values(), strict=True)
        inside = [(at, tensor) for at, tensor in placed if tensor.nbytes and at < end and at + tensor.nbytes > start]
        device = max(inside, key=lambda part: part[1].nbytes)[1].device
        piece = torch.zeros(end - start, dtype=torch.uint8, device=device)
        for at, tensor in inside:
            first, last = max(at, start), min(at + tensor.nbytes, end)
            content = tensor.detach().contiguous().view(-1).view(torch.uint8)
            piece[first - start : last - start].copy_(content[first - at : last - at])
        return piece


def broadcast_tensors(
    group: Group, source: int, tensors: Mapping[str, torch.Tensor] | None, extra: Any = None
) -> tuple[dict[str, torch.Tensor], Any]:
    """Returns the source's tensors and its JSON `extra`. The other workers pass None.

    They receive into new memory, so a fault in the middle leaves their state as it was.
    """
    header = None
    if tensors is not None:
        header = [[(name, str(t.dtype).removeprefix("torch."), t.shape) for name, t in tensors.items()], extra]
    layout, extra = group.broadcast_value(header, source)
    shapes = {name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for name, dtype, shape in layout}
    packed = PackedTensors(shapes if tensors is None else tensors)
    for first in range(0, packed.size, PIECE_BYTES):
        packed.start(group, source, first, PIECE_BYTES)
        group.wait()
    return (packed.open() if tensors is None else dict(tensors)), extra
