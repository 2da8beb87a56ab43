"""Which samples a step trains on. It follows from the step's number alone, so there is no position to save."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import ceil
from numbers import Integral

import numpy as np
import numpy.typing as npt

from rdzv.base.errors import RdzvError
from rdzv.data.pieces import Piece, cut
from rdzv.data.seeds import derive


@dataclass(frozen=True)
class Order:
    """Every epoch uses every sample once; its last batch is short if need be.

    With the `lengths` of the samples, a batch is split into micro-batches of similar length, which need little padding.
    """

    samples: int
    global_batch: int
    micro_batch: int
    seed: int
    is_validation: bool = field(default=False, kw_only=True)
    lengths: Sequence[int] | None = field(default=None, kw_only=True, repr=False, hash=False)

    def __post_init__(self) -> None:
        for name in ("samples", "global_batch", "micro_batch"):
            if not isinstance(value := getattr(self, name), Integral) or value < 1:
                given = value if isinstance(value, Integral) else f"a {type(value).__name__}"
                raise RdzvError(f"Order's {name} is {given}, but must be a whole number of at least 1.")
        if self.lengths is not None and len(self.lengths) != self.samples:
            raise RdzvError(f"Order has {self.samples} samples, but {len(self.lengths)} lengths. Give one for each.")

    @staticmethod
    def for_validation(samples: int, micro_batch: int, seed: int, *, lengths: Sequence[int] | None = None) -> "Order":
        """Every evaluation takes all samples, in the dataset's order and with the same random numbers."""
        return Order(samples, samples, micro_batch, seed, is_validation=True, lengths=lengths)

    @property
    def steps_per_epoch(self) -> int:
        return ceil(self.samples / self.global_batch)

    def samples_in(self, step: int) -> int:
        return min(self.global_batch, self.samples - (step - 1) % self.steps_per_epoch * self.global_batch)

    def pieces(self, step: int) -> list[Piece]:
        """The micro-batches of a step, which counts from 1."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        place = (self.seed, "validation", 0) if self.is_validation else (self.seed, "train", epoch)
        order = np.arange(self.samples) if self.is_validation else _shuffled(self.samples, place)
        start = index * self.global_batch
        end = start + self.samples_in(step)
        indices = order[start:end].tolist()
        if self.lengths is not None:
            indices.sort(key=self.lengths.__getitem__, reverse=True)
        return cut(Piece(place, start, indices), self.micro_batch, self.lengths)


@lru_cache(maxsize=2)
def _shuffled(samples: int, place: tuple[int, str, int]) -> npt.NDArray[np.int64]:
    # Of NumPy's generators, only RandomState promises the same numbers in every version.
    return np.random.RandomState(derive(*place)).permutation(samples)
