"""Loading this worker's micro-batches of a map-style dataset, ahead of need."""

import heapq
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sized
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from rdzv.base.errors import RdzvError
from rdzv.data.base_loader import BaseLoader, Loading, Slot, StepInfo
from rdzv.data.collating import Collator, Loaded
from rdzv.data.order import Order
from rdzv.data.pieces import Piece, cut, joined
from rdzv.sync.speed.balance import Share

MOST_TRIED = 100  # samples or micro-batches, in search of one that can be read


class Loader(BaseLoader):
    """Loads a map-style dataset in `order`. The random numbers of each sample follow from its place in the run.

    `collate` makes a micro-batch of samples. `batch_weight` counts what its loss is a mean over, by default samples.
    `float_dtype` converts its floating-point tensors.

    `workers` processes fetch ahead, on the guess that the share stays as it is. What they miss is loaded here.
    """

    # Spawned everywhere, as on Windows: a forked one would hold the worker's sockets after its death.
    _start_method: Any = "spawn"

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
        super().__init__(Collator(dataset, collate, batch_weight), order.micro_batch, device, float_dtype)
        self._order = order
        self._lengths = order.lengths
        self._kind = "validation" if order.is_validation else "training"
        self._workers = workers
        self._plan = _Plan(lambda number, share: self._own_pieces(order.pieces(number), share))
        self._ahead: Iterator[Loaded] | None = None

    def start(self) -> None:
        """Start the loader processes, and wait until each is at work. Else the first step does, as others wait."""
        if self._workers and self._ahead is None:
            self._ahead = iter(self._start_processes())
            for _ in range(self._workers):
                next(self._ahead)
                self._plan.asked_for.popleft()

    def any_batch(self, samples: int | None = None) -> Any:
        """A micro-batch on the device, for a pass whose result does not count. Given a number, the longest samples."""
        pieces = self._order.pieces(1)
        if samples or self.micro_batch != self._order.micro_batch:
            pieces = cut(joined(pieces), samples or self.micro_batch)
        if samples and self._lengths is not None:
            longest = heapq.nlargest(samples, range(self._order.samples), key=self._lengths.__getitem__)
            pieces.insert(0, Piece(pieces[0].place, 0, longest))
        for piece in pieces[:MOST_TRIED]:
            if (loaded := self._collator.load(piece.part(0, samples or len(piece)))).samples:
                return self._on_device(loaded)
        index, reason = loaded.unreadable.popitem()
        raise RdzvError(f"None of the first samples can be read. {self._name(index).capitalize()} {reason}")

    def samples_in(self, step: StepInfo) -> int:
        return self._order.samples_in(step.number)

    def _pieces(self, number: int, loading: Loading) -> list[Piece]:
        return self._order.pieces(number)

    def _others(self, index: int) -> Iterator[int]:
        return ((index + distance) % self._order.samples for distance in range(1, MOST_TRIED))

    def _fetched(self, slot: Slot, piece: Piece, share: Share) -> Loaded | None:
        if self._ahead is None:
            return None
        self._plan.skip_to(slot, share)
        while self._plan.asked_for[0][0] <= slot:
            fetched = next(self._ahead)
            if self._plan.asked_for.popleft() == (slot, piece):
                return fetched
        return None

    def _start_processes(self) -> DataLoader[Any]:
        return DataLoader(
            cast(Dataset[Loaded], self._collator),
            sampler=self._plan,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self._workers,
            multiprocessing_context=self._start_method,
            worker_init_fn=_outlive_ctrl_c,
            pin_memory=self._device.type == "cuda",
            generator=torch.Generator(),
        )


class _Plan:
    """What to fetch next. It is read only while this worker has a share, so there always is something."""

    def __init__(self, own_pieces: Callable[[int, Share], tuple[range, list[Piece]]]) -> None:
        self._own_pieces = own_pieces
        self._next: Slot = 1, 0
        self._share = Share()
        self.asked_for: deque[tuple[Slot, Piece]] = deque()

    def skip_to(self, slot: Slot, share: Share) -> None:
        self._next, self._share = max(self._next, slot), share

    def __iter__(self) -> Iterator[Piece]:
        while True:
            number, share = self._next[0], self._share
            numbers, pieces = self._own_pieces(number, share)
            for index, piece in enumerate(pieces, numbers.start):
                if (number, index) >= self._next:
                    self._next = number, index + 1
                    self.asked_for.append(((number, index), piece))
                    yield piece
                    if (self._next[0], self._share) != (number, share):
                        break
            else:
                self._next = number + 1, 0


def _unchanged(item: Any) -> Any:
    return item


def _outlive_ctrl_c(_: int) -> None:
    """The worker finishes its step after Ctrl-C, and needs its loaders for that. They end when it does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        os.setpgrp()
