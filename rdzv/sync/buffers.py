"""Buffers that a forward pass changes, such as BatchNorm's. As under DDP, every worker takes one worker's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from rdzv import torch_private
from rdzv.base.devices import read_numbers
from rdzv.group.base import Group
from rdzv.group.transfer import PackedTensors, broadcast_tensors

# torch 2.13 fails when a tensor with a pending copy grows in place. So copying on write is kept for where it pays.
COPY_ON_WRITE_FROM_BYTES = 1 << 20
CHEAP_TO_CLONE_BYTES = 16 << 20  # of all buffers together


class _Guess(NamedTuple):
    source: int
    indices: frozenset[int]


class BufferBackup:
    """The model's buffers as they were when the step began, so that a failed step can be undone.

    Large ones are copied only once something writes to them, so constant ones cost neither time nor memory.
    """

    def __init__(self, model: nn.Module, first_shapes: Mapping[str, torch.Size]) -> None:
        self._model = model
        self._first_shapes = first_shapes
        # Sparse ones, such as a graph's edges, are taken to be constant. Meta ones are on another worker.
        dense = {name for name, each in model.named_buffers() if each.layout == torch.strided and not each.is_meta}
        self.names = sorted(dense & model.state_dict().keys()) if dense else []
        self.before: dict[str, torch.Tensor] = {}

    def live(self) -> dict[str, torch.Tensor]:
        return {name: self._model.get_buffer(name) for name in self.names}

    def remember(self) -> None:
        self.before = {}  # freed first
        live = {name: buffer.detach() for name, buffer in self.live().items()}
        is_costly = sum(buffer.nbytes for buffer in live.values()) > CHEAP_TO_CLONE_BYTES
        for name, buffer in live.items():
            is_steady = buffer.nbytes >= COPY_ON_WRITE_FROM_BYTES and buffer.shape == self._first_shapes.get(name)
            self.before[name] = torch_private.copy_on_write(buffer) if is_costly and is_steady else buffer.clone()

    def maybe_changed(self) -> dict[str, torch.Tensor]:
        """The earlier values of all but those that nothing has written to."""
        now = self.live()
        return {name: then for name, then in self.before.items() if not torch_private.is_unwritten(now[name], then)}

    def roll_back(self) -> None:
        self.assign(self.maybe_changed())

    @torch.no_grad()
    def assign(self, values: dict[str, torch.Tensor]) -> None:
        for name, value in values.items():
            buffer = self._model.get_buffer(name)
            if buffer.shape != value.shape:
                buffer.data = buffer.new_empty(value.shape)
            buffer.copy_(value)


class BufferSync:
    """The same ones change at every step, so they leave with the gradients, on the guess that they will again."""

    def __init__(self, backup: BufferBackup, group: Group) -> None:
        self._backup = backup
        self._group = group
        self._names = backup.names
        self._guess: _Guess | None = None
        self._packed: PackedTensors | None = None

    def send(self) -> tuple[str, bool]:
        """Gives what to tell the others: which buffers have changed, as a mask, and whether any has a new shape."""
        if self._group.size == 1:
            return "0", False
        now, before = self._backup.live(), self._backup.before
        alike = {name: now[name].shape == then.shape for name, then in before.items()}
        differ = {
            name: (now[name] != then).any() if alike[name] else torch.tensor(True)
            for name, then in self._backup.maybe_changed().items()
        }
        differs = dict(zip(differ, read_numbers(list(differ.values())), strict=True))
        mask = sum(differs.get(name, False) << index for index, name in enumerate(self._names))
        if self._guess:
            names = [self._names[index] for index in sorted(self._guess.indices)]
            self._packed = PackedTensors({name: (now if alike[name] else before)[name] for name in names})
            self._packed.start(self._group, self._guess.source)
        return f"{mask:x}", not all(alike.values())

    def settle(self, reports: Sequence[tuple[str, bool]], weights: Sequence[float]) -> None:
        masks = [int(mask, 16) for mask, _ in reports]
        changed = frozenset(index for index in range(len(self._names)) if any(mask >> index & 1 for mask in masks))
        guess, packed, self._packed = self._guess, self._packed, None
        if not changed:
            return
        busiest = weights.index(max(weights))
        is_reshaped = any(reshaped for _, reshaped in reports)
        if guess and packed and changed <= guess.indices and weights[guess.source] and not is_reshaped:
            source, values = guess.source, packed.open()
        else:
            now = self._backup.live()
            own = {name: now[name] for index, name in enumerate(self._names) if index in changed}
            source = busiest
            values = broadcast_tensors(self._group, source, own if self._group.rank == source else None)
        if self._group.rank != source:
            self._backup.assign(values)
        self._guess = _Guess(busiest, changed | (guess.indices if guess else frozenset()))
