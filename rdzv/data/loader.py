"""Loading this worker's micro-batches, ahead of need."""

import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sized
from itertools import count
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from rdzv.base.errors import RdzvError
from rdzv.data.moving import move_batch
from rdzv.data.order import Order, Piece
from rdzv.data.seeds import reseed
from rdzv.sync.speed.balance import Share

Slot = tuple[int, int]  # which step or evaluation, and which of its pieces


class StepInfo(Protocol):
    """What a loader reads of an `rdzv.Step`."""

    @property
    def number(self) -> int: ...

    @property
    def is_evaluation(self) -> bool: ...

    @property
    def share(self) -> Share: ...


class Loader:
    """Loads a map-style dataset in `order`. The random numbers of each sample follow from its place in the run.

    `collate` makes a micro-batch of samples. `batch_weight` counts what its loss is a mean over, by default samples.
    `float_dtype` converts its floating-point tensors.

    `workers` processes fetch ahead, on the guess that the share stays as it is. What they miss is loaded here.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        order: Order,
        *,
        collate: Callable[[list[Any]], Any] = default_collate,
        batch_weight: Callable[[Any], float | None] | None = None,
        device: torch.device | str = "cpu",
        float_dtype: torch.dtype | None = None,
        workers: int = 0,
    ) -> None:
        if isinstance(dataset, Sized) and len(dataset) != order.samples:
            raise RdzvError(
                f"The dataset has {len(dataset)} samples, but its Order has {order.samples}. Give it len(dataset)."
            )
        self._device = torch.device(device)
        self._float_dtype = float_dtype
        self._workers = workers
        self._pieces = _Pieces(dataset, collate, batch_weight)
        self._plan = _Plan(order)
        self._evaluations = count(1)
        self._fetched: Iterator[Any] | None = None

    def start(self) -> None:
        """Start the loader processes, and wait until each is at work. Else the first step does, as others wait."""
        if self._workers and self._fetched is None:
            self._fetched = iter(self._start_processes())
            for _ in range(self._workers):
                next(self._fetched)
                self._plan.asked_for.popleft()

    def any_batch(self) -> Any:
        """A micro-batch on the device, for a pass whose result does not count."""
        batch, _ = self._pieces[self._plan.pieces(1)[0]]
        return move_batch(batch, self._device, self._float_dtype)

    def pieces_in(self, step: StepInfo) -> int:
        """The number of micro-batches, for all workers together."""
        return len(self._plan.pieces(step.number))

    def micro_batches(self, step: StepInfo, share: Share | None = None) -> Iterator[tuple[Any, float, bool]]:
        """Each batch on the device, its weight, and whether it is the last. Dropout is seeded for it by then."""
        return self.batches(next(self._evaluations) if step.is_evaluation else step.number, share or step.share)

    def batches(self, number: int, share: Share) -> Iterator[tuple[Any, float, bool]]:
        """As `micro_batches`, outside a run."""
        self.start()
        self._plan.share = share
        mine = self._plan.mine(number)
        for index, piece in mine:
            batch, weight = self._take((number, index)) or self._pieces[piece]
            reseed(*piece.place, piece.first, "model", device=self._device)
            yield move_batch(batch, self._device, self._float_dtype), weight, index == mine[-1][0]

    def _take(self, slot: Slot) -> Any:
        if self._fetched is None:
            return None
        self._plan.skip_to(slot)
        while self._plan.asked_for[0] <= slot:
            fetched = next(self._fetched)
            if self._plan.asked_for.popleft() == slot:
                return fetched
        return None

    def _start_processes(self) -> DataLoader[Any]:
        return DataLoader(
            self._pieces,
            sampler=self._plan,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self._workers,
            # Spawned everywhere, as on Windows: a forked one would hold the worker's sockets after its death.
            multiprocessing_context="spawn",
            worker_init_fn=_outlive_ctrl_c,
            pin_memory=self._device.type == "cuda",
            generator=torch.Generator(),
        )


class _Plan:
    """What to fetch next. It is read only while this worker has a share, so there always is something."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._next: Slot = 1, 0
        self.share = Share()
        self.asked_for: deque[Slot] = deque()

    def pieces(self, number: int) -> list[Piece]:
        return self._order.pieces(number)

    def mine(self, number: int) -> list[tuple[int, Piece]]:
        pieces = self.pieces(number)
        return [(index, pieces[index]) for index in self.share(len(pieces))]

    def skip_to(self, slot: Slot) -> None:
        self._next = max(self._next, slot)

    def __iter__(self) -> Iterator[Piece]:
        while True:
            number, share = self._next[0], self.share
            for index, piece in self.mine(number):
                if (number, index) >= self._next:
                    self._next = number, index + 1
                    self.asked_for.append((number, index))
                    yield piece
                    if (self._next[0], self.share) != (number, share):
                        break
            else:
                self._next = number + 1, 0


class _Pieces(Dataset[tuple[Any, float]]):
    def __init__(
        self, dataset: Dataset[Any], collate: Callable[[list[Any]], Any], weigh: Callable[[Any], float | None] | None
    ) -> None:
        self._dataset = dataset
        self._collate = collate
        self._weigh = weigh

    def __getitem__(self, piece: Piece) -> tuple[Any, float]:
        samples = []
        for position, index in enumerate(piece.indices, piece.first):
            reseed(*piece.place, position)  # so that augmentation is the same on whichever machine does it
            samples.append(self._dataset[index])
        batch = self._collate(samples)
        weight = self._weigh(batch) if self._weigh else None
        return batch, float(len(samples) if weight is None else weight)


def _unchanged(item: Any) -> Any:
    return item


def _outlive_ctrl_c(_: int) -> None:
    """The worker finishes its step after Ctrl-C, and needs its loaders for that. They end when it does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        os.setpgrp()
