"""Buffers that a forward pass changes, such as BatchNorm's. As under DDP, every worker takes rank 0's."""

import torch
from torch import nn

from rdzv.devices import read_numbers
from rdzv.group.base import Group
from rdzv.group.transfer import broadcast_tensors


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # Sparse ones, such as a graph's edges, are taken to be constant.
        dense = {name for name, buffer in model.named_buffers() if buffer.layout == torch.strided}
        self._names = sorted(dense & model.state_dict().keys())
        self._before: dict[str, torch.Tensor] = {}

    def remember(self) -> None:
        self._before = {name: self._model.get_buffer(name).detach().clone() for name in self._names}

    def changed(self) -> list[int]:
        pairs = [(self._model.get_buffer(name), self._before[name]) for name in self._names]
        differ = [(now != then).any() if now.shape == then.shape else torch.tensor(True) for now, then in pairs]
        return [index for index, differs in enumerate(read_numbers(differ)) if differs]

    def follow_rank_zero(self, group: Group, changed: set[int]) -> None:
        if changed and group.size > 1:
            names = [self._names[index] for index in sorted(changed)]
            own = {name: self._model.get_buffer(name) for name in names} if group.rank == 0 else None
            values, _ = broadcast_tensors(group, 0, own)
            if own is None:
                self._set(values)

    def roll_back(self) -> None:
        self._set(self._before)

    @torch.no_grad()
    def _set(self, values: dict[str, torch.Tensor]) -> None:
        for name, value in values.items():
            buffer = self._model.get_buffer(name)
            (buffer if buffer.shape == value.shape else buffer.resize_(value.shape)).copy_(value)
