"""`sync=exact`: every gradient is summed in full, at every step."""

from collections.abc import Sequence

import torch
from torch import nn

from rdzv.group.base import Group


class ExactSync:
    """Belongs to one group, since a group that breaks takes its buffers with it."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._layout: list[int] = []
        self._flats: list[torch.Tensor] = []
        self._slots: list[torch.Tensor] = []

    def start(self, parameters: Sequence[nn.Parameter], factor: float) -> None:
        """Begin to sum the gradients, times `factor`. The sum is there after the group's next `wait`."""
        self._factor = factor
        if self._group.size == 1:
            return
        if self._layout != [id(parameter) for parameter in parameters]:
            self._allocate(parameters)
        for parameter, slot in zip(parameters, self._slots, strict=True):
            if parameter.grad is None:
                slot.zero_()
            else:
                slot.copy_(parameter.grad.to_dense())
        for flat in self._flats:
            if factor != 1:
                flat.mul_(factor)
            self._group.start_sum(torch.view_as_real(flat) if flat.is_complex() else flat)

    def finish(self, parameters: Sequence[nn.Parameter], used: Sequence[bool], weight: float) -> None:
        """Set each gradient to the mean. One that no worker computed stays None, so the optimizer skips it."""
        for index, parameter in enumerate(parameters):
            if not used[index]:
                continue
            own = None if parameter.grad is None else parameter.grad.to_dense()
            if self._group.size == 1:
                assert own is not None
                parameter.grad = own.mul_(self._factor / weight)
            else:
                mean = self._slots[index].div_(weight)
                parameter.grad = (torch.empty_like(parameter) if own is None else own).copy_(mean)

    def _allocate(self, parameters: Sequence[nn.Parameter]) -> None:
        # 16-bit gradients travel as 32-bit ones: a weighted sum would overflow or lose its low bits.
        wire_types = [torch.promote_types(parameter.dtype, torch.float32) for parameter in parameters]
        slots = {}
        self._flats = []
        for dtype in dict.fromkeys(wire_types):
            indices = [index for index, wire_type in enumerate(wire_types) if wire_type == dtype]
            sizes = [parameters[index].numel() for index in indices]
            self._flats.append(torch.empty(sum(sizes), dtype=dtype, device=parameters[0].device))
            for index, part in zip(indices, self._flats[-1].split(sizes), strict=True):
                slots[index] = part.view(parameters[index].shape)
        self._slots = [slots[index] for index in range(len(parameters))]
        self._layout = [id(parameter) for parameter in parameters]
