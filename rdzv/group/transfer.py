"""Sending named tensors from one worker to the others, as bytes."""

from collections.abc import Mapping, Sequence, Set
from itertools import accumulate

import torch

from rdzv.formats.tensor_bytes import bytes_of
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

    def start_to(self, group: Group, source: int, target: int, first: int, most_bytes: int) -> None:
        end = min(self.size, first + most_bytes)
        if group.rank == source:
            piece = self._pack(first, end)
        elif group.rank == target:
            piece = self._received()[first:end]
        else:
            piece = torch.empty(end - first, dtype=torch.uint8, device="cpu")  # only its size counts
        group.plain.start_transfer(piece, source, target)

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
            piece[first - start : last - start].copy_(bytes_of(tensor.detach(), first - at, last - at))
        return piece


def broadcast_tensors(
    group: Group, source: int, tensors: Mapping[str, torch.Tensor] | None, target: int | None = None
) -> dict[str, torch.Tensor]:
    """Returns the source's tensors. The other workers pass None. With a `target`, only that one receives any.

    They receive into new memory, so a fault in the middle leaves their state as it was.
    """
    layout = [(name, str(t.dtype).removeprefix("torch."), t.shape) for name, t in (tensors or {}).items()]
    layout = group.broadcast_value(layout, source)
    shapes = {name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for name, dtype, shape in layout}
    packed = PackedTensors(shapes if tensors is None else tensors)
    for first in range(0, packed.size, PIECE_BYTES):
        if target is None:
            packed.start(group, source, first, PIECE_BYTES)
        else:
            packed.start_to(group, source, target, first, PIECE_BYTES)
        group.wait()
    if tensors is not None:
        return dict(tensors)
    return packed.open() if target in (None, group.rank) else {}


def send_to_each(
    group: Group, source: int, tensors: Mapping[str, torch.Tensor], wanted: Sequence[Set[str]]
) -> dict[str, torch.Tensor]:
    """Give each worker those of the source's `tensors` that it wants, and no others. `wanted` is by rank."""
    others = [rank for rank in range(group.size) if rank != source]
    by_all = set.intersection(*(set(wanted[rank]) for rank in others))
    received: dict[str, torch.Tensor] = {}
    for target, names in [(None, by_all), *((rank, wanted[rank] - by_all) for rank in others)]:
        if names:
            own = {name: tensors[name] for name in sorted(names)} if group.rank == source else None
            received |= broadcast_tensors(group, source, own, target)
    return received
