"""What a loader does whatever its samples come from: take this worker's share, and leave out bad samples."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch

from rdzv.data.bad_samples import BadSamples
from rdzv.data.collating import Collator, Loaded
from rdzv.data.moving import move_batch
from rdzv.data.nan_search import NanSearch
from rdzv.data.pieces import Piece, joined, own_pieces
from rdzv.data.seeds import reseed
from rdzv.sync.speed.balance import Share

MicroBatches = Iterator[tuple[Any, float, bool]]
Slot = tuple[int, int]  # which step or evaluation, and which of its pieces


@dataclass
class Loading:
    """What a step and its loader tell each other."""

    bad_samples: BadSamples
    on_progress: Callable[[], None] = lambda: None
    pieces: int | None = None  # how many of the shared pieces were this worker's, if those are not its micro-batches
    missed_seconds: float = 0.0  # spent on loading what the loader processes usually fetch ahead
    stream_place: str = ""  # where the step ends in a stream, which must be the same on all workers
    find_nan_samples: Callable[[], bool] = lambda: False  # adds them to `bad_samples`, and tells if there were any
    try_samples: Callable[[Collection[str]], None] = lambda names: None  # adds those that are bad here too


class StepInfo(Protocol):
    """What a loader uses of an `rdzv.Step`."""

    number: int
    is_evaluation: bool
    share: Share
    loading: Loading


class BaseLoader(ABC):
    _lengths: Sequence[int] | None = None
    _kind = "training"
    _workers = 0  # processes that fetch ahead
    _indices_are_stable = True  # whether an index means the same sample in every epoch

    def __init__(
        self, collator: Collator, micro_batch: int, device: torch.device | str, float_dtype: torch.dtype | None
    ) -> None:
        self.micro_batch = self._first_size = micro_batch
        """This worker may change its own at any time."""
        self.is_finite: Callable[[Any], bool] | None = None
        """Tries a batch on the model. With it, a step whose loss is NaN looks for the samples that cause that."""
        self.pairs_lone_samples = False
        """For a model that refuses a single sample: such a micro-batch gets a second one, which is thus used twice."""
        self._collator = collator
        self._device = torch.device(device)
        self._float_dtype = float_dtype
        self._evaluations = count(1)

    @abstractmethod
    def start(self) -> None:
        """Do what is slow only once. Else the first step does, as others wait."""

    @abstractmethod
    def any_batch(self, samples: int | None = None) -> Any:
        """A micro-batch on the device, for a pass whose result does not count."""

    @abstractmethod
    def samples_in(self, step: StepInfo) -> int:
        """For all workers together."""

    def pieces_in(self, step: StepInfo) -> int:
        """The number of micro-batches, for all workers together, if they have one size."""
        return len(self._pieces(step.number, step.loading))

    def micro_batches(self, step: StepInfo, share: Share | None = None) -> MicroBatches:
        """Each batch on the device, its weight, and whether it is the last. Dropout is seeded for it by then."""
        number = next(self._evaluations) if step.is_evaluation else step.number
        return self._each_batch(number, share or step.share, step.loading)

    def batches(self, number: int, share: Share, *, skip_bad_samples: int = 0) -> MicroBatches:
        """As `micro_batches`, outside a run."""
        loading = Loading(BadSamples(skip_bad_samples))
        if skip_bad_samples:
            batch = self._pieces(number, loading)
            self._find_nan_samples(batch, self._own_pieces(batch, share)[1], loading)
        yield from self._each_batch(number, share, loading)
        loading.bad_samples.announce()

    @abstractmethod
    def _pieces(self, number: int, loading: Loading) -> list[Piece]:
        """All micro-batches of a step, in the size that the loader was made with."""

    @abstractmethod
    def _others(self, index: int) -> Iterator[int]:
        """Some samples, of which one may be added to this one."""

    def _fetched(self, slot: Slot, piece: Piece, share: Share) -> Loaded | None:
        """If it has been loaded ahead."""
        return None

    def _own_pieces(self, pieces: list[Piece], share: Share) -> tuple[range, list[Piece]]:
        needs_own_cuts = share.by_samples or self.micro_batch != self._first_size
        return own_pieces(pieces, share, self.micro_batch if needs_own_cuts else None, self._lengths)

    def _each_batch(self, number: int, share: Share, loading: Loading) -> MicroBatches:
        self.start()
        batch = self._pieces(number, loading)
        numbers, pieces = self._own_pieces(batch, share)
        if len(numbers) != len(pieces):
            loading.pieces = len(numbers)
        loading.find_nan_samples = partial(self._find_nan_samples, batch, pieces, loading)
        loading.try_samples = partial(self._try_samples, batch, loading)
        for index, piece in enumerate(pieces, numbers.start):
            fetched, started = self._fetched((number, index), piece, share), time.perf_counter()
            loaded = self._load(piece, loading.bad_samples, fetched)
            if self._workers and not fetched:
                loading.missed_seconds += time.perf_counter() - started
            # Among workers with shares, the step decides. Here, each worker that there is meets the same sample.
            if loading.bad_samples.found and share == Share() and loading.bad_samples.are_too_many():
                raise loading.bad_samples.error()
            if loaded.samples:
                yield self._ready(piece, loaded), loaded.weight, piece is pieces[-1]

    def _load(self, piece: Piece, bad: BadSamples, fetched: Loaded | None = None) -> Loaded:
        without = self._bad_among(piece.indices, bad)
        loaded = self._collator.load(piece, without) if without or not fetched else fetched
        bad.found |= {self._name(index): reason for index, reason in loaded.unreadable.items()}
        if loaded.samples == 1 and self.pairs_lone_samples:
            for other in self._others(piece.indices[0]):
                pair = piece.with_sample(other, position=-1)
                if (paired := self._collator.load(pair, self._bad_among(pair.indices, bad))).samples == 2:
                    return paired
        return loaded

    def _ready(self, piece: Piece, loaded: Loaded) -> Any:
        reseed(*piece.place, piece.first, "model", device=self._device)
        return self._on_device(loaded)

    def _on_device(self, loaded: Loaded) -> Any:
        return move_batch(loaded.batch, self._device, self._float_dtype)

    def _name(self, index: int) -> str:
        return f"{self._kind} sample {index}"

    def _bad_among(self, indices: Sequence[int], bad: BadSamples) -> set[int]:
        known = bad.known if self._indices_are_stable else frozenset()
        if not (known or bad.found):
            return set()
        return {index for index in indices if (name := self._name(index)) in known or name in bad.found}

    def _try_samples(self, batch: list[Piece], loading: Loading, names: Collection[str]) -> None:
        named = [each for each in joined(batch).singles() if self._name(each.indices[0]) in names]
        for piece in named:
            self._load(piece, loading.bad_samples)
        self._find_nan_samples(batch, named, loading)

    def _find_nan_samples(self, batch: list[Piece], among: list[Piece], loading: Loading) -> bool:
        if not (is_finite := self.is_finite):
            return False

        def gives_nan(piece: Piece) -> bool:
            loading.on_progress()
            loaded = self._collator.load(piece, self._bad_among(piece.indices, loading.bad_samples))
            return bool(loaded.weight) and not is_finite(self._ready(piece, loaded))

        found = NanSearch(joined(batch), gives_nan, fits_two=self.micro_batch > 1).among(among)
        loading.bad_samples.found |= {
            self._name(each): "makes the loss or its gradient NaN or infinite." for each in found
        }
        return bool(found)
