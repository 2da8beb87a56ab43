"""Buffers that a forward pass changes, such as BatchNorm's. As under DDP, every worker takes one worker's."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from rdzv import torch_private
from rdzv.base.devices import copy_tensors, read_numbers
from rdzv.group.base import Group
from rdzv.group.transfer import ALIGNMENT, broadcast_tensors

# torch 2.13 fails when a tensor with a pending copy grows in place. So copying on write is kept for where it pays.
COPY_ON_WRITE_FROM_BYTES = 1 << 20
CHEAP_TO_CLONE_BYTES = 16 << 20  # of all buffers together


class _Guess(NamedTuple):
    source: int
    names: frozenset[str]


class BufferBackup:
    """The model's buffers as they were when the step began, so that a failed step can be undone.

    Large ones are copied only once something writes to them, so constant ones cost neither time nor memory.
    """

    def __init__(self, model: nn.Module, first_shapes: Mapping[str, torch.Size]) -> None:
        self._model = model
        self._first_shapes = first_shapes
        self._tables = [
            (f"{path}." if path else "", torch_private.own_buffers(module)) for path, module in model.named_modules()
        ]
        self._is_saved: dict[str, bool] = {}
        self._live: dict[str, torch.Tensor] = {}
        self._ids: list[tuple[str, str, int]] = []  # of all that the tables held when `_live` was found
        self._forms: list[Any] = []  # of the buffers that `before` has room for
        self._clones: list[tuple[list[str], list[torch.Tensor]]] = []  # by type, as a GPU copies each in one kernel
        self._lazy: list[str] = []  # the others
        self.before: dict[str, torch.Tensor] = {}

    def live(self) -> dict[str, torch.Tensor]:
        """A forward pass may make a buffer, replace one, or set one to None."""
        ids = [(prefix, name, id(each)) for prefix, table in self._tables if table for name, each in table.items()]
        if ids != self._ids:
            # Held, so that no new tensor can get one of those ids.
            self._held = [each for _, table in self._tables for each in table.values()]
            self._live, self._ids = self._find(), ids
        return self._live

    def remember(self) -> None:
        if not (live := self.live()):
            self.before, self._forms = {}, []
            return
        if (forms := _forms(live)) != self._forms:
            self._make_room(live)
            self._forms = forms
        with torch.no_grad():
            for names, clones in self._clones:
                torch._foreach_copy_(clones, [live[name] for name in names])
        for name in self._lazy:
            self.before[name] = torch_private.copy_on_write(live[name].detach())

    def maybe_changed(self) -> dict[str, torch.Tensor]:
        """The earlier values of all but those that nothing has written to."""
        now = self.live()
        return {
            name: then
            for name, then in self.before.items()
            if name not in now or not torch_private.is_unwritten(now[name], then)
        }

    def roll_back(self) -> None:
        self.assign(self.maybe_changed())

    def drop(self, names: set[str]) -> None:
        for name in names & self.live().keys():
            path, _, own_name = name.rpartition(".")
            setattr(self._model.get_submodule(path), own_name, None)

    @torch.no_grad()
    def assign(self, values: dict[str, torch.Tensor]) -> None:
        now, in_place = self.live(), []
        for name, value in values.items():
            if (buffer := now.get(name)) is None:
                path, _, own_name = name.rpartition(".")
                owner = self._model.get_submodule(path)
                nearest = next(chain(owner.parameters(), self._model.parameters()), value)
                vars(owner).pop(own_name, None)  # a plain None may hold its place
                owner.register_buffer(own_name, value.to(nearest.device, copy=True))
            elif _is_alike(buffer, value) and 0 not in buffer.stride():  # what `expand` gave cannot be written to
                in_place.append(name)
            else:
                buffer.data = value.to(buffer.device, copy=True)
        copy_tensors([now[name] for name in in_place], [values[name] for name in in_place])

    def _find(self) -> dict[str, torch.Tensor]:
        # Sparse ones, such as a graph's edges, are taken to be constant. Meta ones are on another worker.
        first_names: dict[torch.Tensor, str] = {}  # layers may share one
        for prefix, table in self._tables:
            for name, buffer in table.items():
                if buffer is not None and buffer.layout == torch.strided and not buffer.is_meta:
                    first_names.setdefault(buffer, prefix + name)
        found = {name: buffer for buffer, name in first_names.items()}
        if found.keys() - self._is_saved.keys():
            saved = self._model.state_dict().keys()
            self._is_saved |= {name: name in saved for name in found}
        return {name: buffer for name, buffer in found.items() if self._is_saved[name]}

    @torch.inference_mode(False)  # an evaluation may be the first to need it, and a training step the next
    def _make_room(self, live: dict[str, torch.Tensor]) -> None:
        self.before, self._clones, self._lazy = {}, [], []  # freed first
        is_costly = sum(buffer.nbytes for buffer in live.values()) > CHEAP_TO_CLONE_BYTES
        alike = defaultdict(list)
        for name, buffer in live.items():
            is_steady = buffer.nbytes >= COPY_ON_WRITE_FROM_BYTES and buffer.shape == self._first_shapes.get(name)
            if is_costly and is_steady:
                self._lazy.append(name)
            else:
                self.before[name] = buffer.detach().clone()
                alike[type(buffer), buffer.dtype, buffer.device].append(name)
        self._clones = [(names, [self.before[name] for name in names]) for names in alike.values()]


class _Parcel:
    """Room for some buffers in one block on their device, so that they travel in one copy, however many they are."""

    @torch.inference_mode(False)
    def __init__(self, like: Mapping[str, torch.Tensor]) -> None:
        self.forms = _forms(like)
        sizes = [-(-each.nbytes // ALIGNMENT) * ALIGNMENT for each in like.values()]
        device = max(like.values(), key=lambda each: each.nbytes).device
        self._block = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        self.contents = {
            name: part[: each.nbytes].view(each.dtype).view(each.shape)
            for (name, each), part in zip(like.items(), self._block.split(sizes), strict=True)
        }

    @torch.no_grad()
    def start(self, group: Group, source: int, buffers: Mapping[str, torch.Tensor]) -> None:
        if group.rank == source:
            copy_tensors(list(self.contents.values()), list(buffers.values()))
        if self._block.numel():
            group.plain.start_broadcast(self._block, source)


class BufferSync:
    """The same ones change at every step, so they leave with the gradients, on the guess that they will again."""

    def __init__(self, backup: BufferBackup, group: Group) -> None:
        self._backup = backup
        self._group = group
        self._names: list[str] | None = None  # those that all workers have; known once they have healed
        self._guess: _Guess | None = None
        self._parcel: _Parcel | None = None

    def send(self) -> tuple[str, bool]:
        """Gives what to tell the others: which buffers have changed, as a mask, and whether any has a new form.

        A new form is another shape or type, or having come or gone.
        """
        if self._group.size == 1:
            return "0", False
        now, before = self._backup.live(), self._backup.before
        names = self._names = sorted(before) if self._names is None else self._names
        alike = {name for name, then in before.items() if name in now and _is_alike(now[name], then)}
        expected = self._guess.names if self._guess else frozenset()  # they travel anyway, so they need no comparing
        differ = {
            name: (now[name] != then).any() if name in alike else torch.tensor(True)
            for name, then in self._backup.maybe_changed().items()
            if name not in expected
        }
        differs = dict.fromkeys(expected, True) | dict(zip(differ, read_numbers(list(differ.values())), strict=True))
        mask = sum(differs.get(name, False) << index for index, name in enumerate(names))
        guessed = {name: (now if name in alike else before)[name] for name in sorted(expected & before.keys())}
        if self._guess and guessed:
            if not self._parcel or self._parcel.forms != _forms(guessed):
                self._parcel = _Parcel(guessed)
            self._parcel.start(self._group, self._guess.source, guessed)
        else:
            self._parcel = None
        return f"{mask:x}", not (alike == now.keys() == set(names))

    def settle(self, reports: Sequence[tuple[str, bool]], weights: Sequence[float]) -> None:
        masks = [int(mask, 16) for mask, _ in reports]
        changed = {name for index, name in enumerate(self._names or ()) if any(mask >> index & 1 for mask in masks)}
        guess, parcel = self._guess, self._parcel
        busiest = weights.index(max(weights))
        has_new_form = any(is_new for _, is_new in reports)
        if has_new_form:
            changed &= self._agree_on_names(weights, busiest)
            self._guess = guess = None
        if not changed:
            return
        if guess and parcel and changed <= guess.names and weights[guess.source]:
            if self._group.rank != guess.source:
                self._backup.assign(parcel.contents)
        else:
            self._take_from(busiest, changed)
        self._guess = _Guess(busiest, frozenset(changed | (guess.names if guess else set())))

    def _agree_on_names(self, weights: Sequence[float], busiest: int) -> set[str]:
        """A new buffer goes to all, and what the busiest has dropped all drop. Gives the earlier ones that remain."""
        held = [set(each) for each in self._group.gather(list(self._backup.live()))]
        known = set(self._names or ())
        kept = known & held[busiest]
        self._backup.drop(known - kept)
        self._names = sorted(kept | (set().union(*held) - known))
        for rank in sorted(range(len(held)), key=lambda rank: -weights[rank]):
            if new := held[rank] - known:
                self._take_from(rank, new)
                known |= new
        return kept

    def _take_from(self, source: int, names: set[str]) -> None:
        if self._group.rank == source:
            now = self._backup.live()
            broadcast_tensors(self._group, source, {name: now[name] for name in sorted(names)})
        else:
            self._backup.assign(broadcast_tensors(self._group, source, None))


def _forms(buffers: Mapping[str, torch.Tensor]) -> list[Any]:
    return [(name, each.shape, each.dtype, each.device) for name, each in buffers.items()]


def _is_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype
