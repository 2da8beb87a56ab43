"""Cutting the weights into fragments of equal size. A cut may go through a tensor."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import torch


class Span(NamedTuple):
    """A part of one tensor. It counts real numbers in row-major order, whatever the tensor's layout in memory."""

    name: str
    first: int
    end: int

    def of(self, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """A view, if the tensor is contiguous."""
        return _flat(tensors[self.name].detach())[self.first : self.end]

    @contextmanager
    def editing(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[torch.Tensor]:
        tensor = tensors[self.name].detach()
        whole = tensor.contiguous()
        yield _flat(whole)[self.first : self.end]
        if whole is not tensor:
            tensor.copy_(whole)


class Fragment(NamedTuple):
    spans: list[Span]
    size: int

    def split(self, values: torch.Tensor) -> Iterator[tuple[Span, torch.Tensor]]:
        """Each span, with its part of a vector that has a number for each of the fragment's."""
        parts = values.split([span.end - span.first for span in self.spans]) if self.spans else ()
        return zip(self.spans, parts, strict=True)

    def chunks(self, size: int) -> list["Fragment"]:
        """Each has this size, but for the last."""
        return _cut_at(self.spans, [*range(0, self.size, size), self.size])


def count_numbers(tensor: torch.Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def cut(tensors: Mapping[str, torch.Tensor], count: int) -> list[Fragment]:
    """Their sizes differ by one number at most."""
    spans = [Span(name, 0, count_numbers(tensor)) for name, tensor in tensors.items()]
    total = sum(span.end for span in spans)
    return _cut_at(spans, [total * index // count for index in range(count + 1)])


def _cut_at(spans: Sequence[Span], bounds: Sequence[int]) -> list[Fragment]:
    fragments = [Fragment([], end - first) for first, end in pairwise(bounds)]
    index = position = 0
    for name, first, end in spans:
        while first < end:
            while bounds[index + 1] <= position:
                index += 1
            size = min(end - first, bounds[index + 1] - position)
            fragments[index].spans.append(Span(name, first, first + size))
            first, position = first + size, position + size
    return fragments


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
