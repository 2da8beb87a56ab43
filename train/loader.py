"""Loading this worker's micro-batches, ahead of need."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

import rdzv
from train.devices import Hardware
from train.order import Order, Piece
from train.seeds import reseed
from train.task import Hooks


class Loader:
    """Fetches ahead on the guess that the next step follows with the same share, and starts over if not."""

    def __init__(self, dataset: Dataset[Any], order: Order, task: Hooks, hardware: Hardware) -> None:
        self._order = order
        self._hardware = hardware
        self._plan = _Plan(order)
        self._expected: tuple[int, rdzv.Share] | None = None
        self._batches: Iterator[tuple[Any, float]] = iter(())
        workers = hardware.loader_workers
        self._loader: DataLoader[Any] = DataLoader(
            _Pieces(dataset, task.collate, task.batch_weight),
            sampler=self._plan,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=workers,
            persistent_workers=workers > 0,
            # Spawned everywhere, as on Windows: a forked one would hold the worker's sockets after its death.
            multiprocessing_context="spawn" if workers else None,
            worker_init_fn=_outlive_ctrl_c,
            pin_memory=hardware.device.type == "cuda",
            generator=torch.Generator(),
        )

    def micro_batches(self, step: rdzv.Step) -> Iterator[tuple[Any, float]]:
        """Each batch on the device, with its weight. Dropout is seeded for it by the time that it is yielded."""
        number = 1 if step.is_evaluation else step.number
        pieces = _mine(self._order, number, step.share)
        if not pieces:
            self._expected = (number + 1, step.share) if self._expected == (number, step.share) else None
            return
        if self._expected != (number, step.share):
            self._plan.start = number, step.share
            self._batches = iter(self._loader)
        self._expected = None
        for piece in pieces:
            batch, weight = next(self._batches)
            reseed(*piece.place, piece.first, "model", device=self._hardware.device)
            yield self._hardware.move(batch), weight
        self._expected = number + 1, step.share


def _mine(order: Order, step: int, share: rdzv.Share) -> list[Piece]:
    pieces = order.pieces(step)
    return [pieces[index] for index in share(len(pieces))]


class _Plan:
    def __init__(self, order: Order) -> None:
        self._order = order
        self.start = 1, rdzv.Share()

    def __iter__(self) -> Iterator[Piece]:
        first, share = self.start
        for step in count(first) if self._order.shuffle else [first]:
            yield from _mine(self._order, step, share)


class _Pieces(Dataset[tuple[Any, float]]):
    def __init__(
        self, dataset: Dataset[Any], collate: Callable[[list[Any]], Any], weigh: Callable[[Any], float | None]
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
        weight = self._weigh(batch)
        return batch, float(len(samples) if weight is None else weight)


def _unchanged(item: Any) -> Any:
    return item


def _outlive_ctrl_c(_: int) -> None:
    """The worker finishes its step after Ctrl-C, and needs its loaders for that. They end when it does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        os.setpgrp()
