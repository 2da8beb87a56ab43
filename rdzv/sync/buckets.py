"""Summing many tensors as a few flat ones, in an order that follows from the tensors' shapes alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from rdzv.base.devices import copy_tensors
from rdzv.group.base import Group

WireType = Callable[[torch.dtype], torch.dtype]


def full_width(dtype: torch.dtype) -> torch.dtype:
    """16-bit gradients travel as 32-bit ones: a weighted sum would overflow or lose its low bits."""
    return torch.promote_types(dtype, torch.float32)


def half_width(dtype: torch.dtype) -> torch.dtype:
    """bfloat16 has fp32's range, so it overflows only where fp32 would."""
    return dtype if dtype.is_complex else torch.bfloat16


@dataclass(frozen=True)
class Bucket:
    indices: list[int]
    flat: torch.Tensor


class Buckets:
    """Flat buffers for one group only: after a fault, its abandoned operations may still write to them."""

    def __init__(
        self, group: Group, tensors: Sequence[torch.Tensor], wire_type: WireType, most_bytes: float = float("inf")
    ) -> None:
        self._group = group
        self.buckets: list[Bucket] = []
        self.slots: dict[int, torch.Tensor] = {}  # for each tensor, its place in a bucket
        indices: list[int] = []
        size = 0
        for index in reversed(range(len(tensors))):  # the order in which a backward pass finishes them
            dtype = wire_type(tensors[index].dtype)
            if indices and (size >= most_bytes or dtype != wire_type(tensors[indices[0]].dtype)):
                self._add(tensors, indices, wire_type)
                indices, size = [], 0
            indices.append(index)
            size += tensors[index].numel() * dtype.itemsize
        if indices:
            self._add(tensors, indices, wire_type)

    @torch.no_grad()
    def start_sum(self, bucket: Bucket, tensor_at: Callable[[int], torch.Tensor | None], factor: float = 1) -> None:
        given = {index: tensor for index in bucket.indices if (tensor := tensor_at(index)) is not None}
        if len(given) < len(bucket.indices):
            bucket.flat.zero_()
        copy_tensors([self.slots[index] for index in given], list(given.values()))
        if factor != 1:
            bucket.flat.mul_(factor)
        self._group.start_sum(torch.view_as_real(bucket.flat) if bucket.flat.is_complex() else bucket.flat)

    def start_sums(self, tensor_at: Callable[[int], torch.Tensor | None], factor: float = 1) -> None:
        for bucket in self.buckets:
            self.start_sum(bucket, tensor_at, factor)

    def _add(self, tensors: Sequence[torch.Tensor], indices: list[int], wire_type: WireType) -> None:
        sizes = [tensors[index].numel() for index in indices]
        flat = torch.empty(sum(sizes), dtype=wire_type(tensors[indices[0]].dtype), device=tensors[0].device)
        self.buckets.append(Bucket(indices, flat))
        for index, part in zip(indices, flat.split(sizes), strict=True):
            self.slots[index] = part.view(tensors[index].shape)
