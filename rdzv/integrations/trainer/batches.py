"""A Trainer's micro-batches, in the order of its own sampler, for any step and any share."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.base.identity import digest
from rdzv.data.base_loader import Loading
from rdzv.data.fingerprint import fingerprint
from rdzv.data.loader import Loader
from rdzv.data.order import Order
from rdzv.data.pieces import Piece
from rdzv.data.seeds import reseed
from rdzv.data.stream_loader import StreamLoader
from rdzv.formats.snapshot import Stateful
from rdzv.integrations.trainer.private import Internals
from rdzv.sync.speed.balance import Share
from rdzv.worker.step import Step

EPOCHS_HELD = 3  # loader processes fetch ahead


class Work(NamedTuple):
    """One worker's part of a step."""

    numbers: range  # of its micro-batches
    own: Iterator[tuple[Any, float]]  # each with its samples
    loaded: list[Any]  # all micro-batches that have been loaded so far
    pieces: int  # this and the rest are of the whole batch
    samples: int
    items: Any  # Trainer's `num_items_in_batch`


@dataclass
class _StepInfo:
    number: int
    share: Share
    loading: Loading
    is_evaluation: bool = False


class _Epochs:
    """What a sampler gives in each epoch. None is left out, as it may draw from a generator of its own."""

    def __init__(self, dataloader: Any, seed: int) -> None:
        self._dataloader = dataloader
        self._seed = seed
        self._listed: dict[int, tuple[np.ndarray, list[int]]] = {}  # all indices, and where each micro-batch starts
        self._next = 0

    def pieces(self, epoch: int, first: int, count: int) -> list[Piece]:
        if epoch < self._next and epoch not in self._listed:
            self._next = epoch
        while epoch not in self._listed:
            self._list(self._next)
            self._next += 1
        indices, starts = self._listed[epoch]
        bounds = zip(starts[first : first + count], starts[first + 1 :], strict=False)
        return [Piece((self._seed, "train", epoch), start, indices[start:end].tolist()) for start, end in bounds]

    def _list(self, epoch: int) -> None:
        if hasattr(self._dataloader, "set_epoch"):
            self._dataloader.set_epoch(epoch)
        reseed(self._seed, "sampler", epoch)
        batches = list(self._dataloader.batch_sampler)
        self._listed[epoch] = np.concatenate(batches), [0, *accumulate(map(len, batches))]
        if len(self._listed) > EPOCHS_HELD:
            del self._listed[next(iter(self._listed))]


@dataclass(frozen=True)
class _SamplerOrder(Order):
    epochs: _Epochs = field(kw_only=True)
    epoch_steps: int = field(kw_only=True)

    def samples_in(self, step: int) -> int:
        return sum(map(len, self.pieces(step)))

    def pieces(self, step: int) -> list[Piece]:
        epoch, index = divmod(step - 1, self.epoch_steps)
        count = self.global_batch // self.micro_batch
        return self.epochs.pieces(epoch, index * count, count)


class _LoaderLike(Loader):
    def __init__(self, dataloader: Any, order: Order) -> None:
        """Its processes start as the script's would. They may be forked, as this worker has no sockets yet."""
        super().__init__(dataloader.dataset, order, collate=dataloader.collate_fn, workers=dataloader.num_workers)
        self._start_method = dataloader.multiprocessing_context
        self.start()


class Batches:
    def __init__(self, trainer: Any, dataloader: Any, internals: Internals) -> None:
        self._trainer = trainer
        self._internals = internals
        self.skipped = 0  # steps' worth of data, in epochs that a callback has ended
        self.state: dict[str, Stateful] = {}
        args, dataset, collate = trainer.args, dataloader.dataset, dataloader.collate_fn
        size, self._accumulation = args.train_batch_size, args.gradient_accumulation_steps
        self._loader: Loader | StreamLoader
        if isinstance(dataset, IterableDataset):
            self._loader = StreamLoader(dataset, size * self._accumulation, size, args.seed, collate=collate)
            self.state["stream"] = self._loader
            if "epoch" in (args.eval_strategy, args.save_strategy, args.logging_strategy):
                say('Warning: a stream counts as one epoch, so the strategy "epoch" acts only at the end. Use "steps".')
            self.data, self.first_order = f"a stream that starts with {fingerprint(self._loader.first_samples)}", ""
        elif not (getattr(dataloader, "batch_sampler", None) and len(dataloader)):
            raise RdzvError("The training DataLoader has no batches of samples. Check its dataset and its batch_size.")
        else:
            sizes = len(dataset), size * self._accumulation, size
            epochs = _Epochs(dataloader, args.seed)
            order = _SamplerOrder(*sizes, args.seed, epochs=epochs, epoch_steps=internals.steps_per_epoch)
            self.data, self.first_order = fingerprint(dataset), digest([each.indices for each in order.pieces(1)], 8)
            self._loader = _LoaderLike(dataloader, order)
        counts_items = self._count_items([self._loader.any_batch()]) is not None
        self._needs_whole_batch = counts_items or args.include_num_input_tokens_seen != "no"

    def epoch_of(self, step: int) -> int:
        return (step + self.skipped - 1) // int(self._internals.steps_per_epoch)

    def epochs_after(self, step: int) -> float:
        epoch, index = divmod(step + self.skipped - 1, self._internals.steps_per_epoch)
        return float(epoch + min(1, (index + 1) * self._accumulation / self._internals.pieces_per_epoch))

    def steps_left_in_epoch(self, step: int) -> int:
        return -(step + self.skipped) % int(self._internals.steps_per_epoch)

    def work(self, step: Step) -> Work:
        """A loss that is a mean over the whole batch's tokens needs their number. Then each worker loads all."""
        info, started = _StepInfo(step.number + self.skipped, step.share, step.loading), time.perf_counter()
        pieces, samples = self._loader.pieces_in(info), self._loader.samples_in(info)
        numbers = step.share(pieces)
        if self._needs_whole_batch:
            everything = [each[:2] for each in self._loader.micro_batches(info, Share())]
            step.loading.missed_seconds = time.perf_counter() - started
            loaded = [batch for batch, _ in everything]
            own = iter(everything[numbers.start : numbers.stop])
            return Work(numbers, own, loaded, pieces, samples, self._count_items(loaded))
        loaded = []

        def loading() -> Iterator[tuple[Any, float]]:
            for batch, weight, _ in self._loader.micro_batches(info):
                loaded.append(batch)
                yield batch, weight

        return Work(numbers, loading(), loaded, pieces, samples, None)

    def _count_items(self, batches: Sequence[Mapping[str, Any]]) -> Any:
        return self._trainer.get_batch_samples(iter(batches), len(batches), self._trainer.args.device)[1]
