"""Which samples a step trains on. It follows from the step's number alone, so there is no position to save."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from math import ceil
from numbers import Integral

import numpy as np
import numpy.typing as npt

from rdzv.base.errors import RdzvError
from rdzv.data.seeds import derive


@dataclass(frozen=True)
class Piece:
    """One micro-batch, before it is loaded."""

    place: tuple[int | str, ...]  # where in the run it is, which seeds its samples and its dropout
    first: int  # the position of its first sample in the epoch
    indices: list[int]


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
        order = np.arange(self.samples) if self.is_validation else _shuffled(self.samples, derive(*place))
        start = index * self.global_batch
        end = start + self.samples_in(step)
        cuts = list(range(start, end, self.micro_batch))
        if self.micro_batch > 1 and len(cuts) > 1 and cuts[-1] == end - 1:
            cuts.pop()  # BatchNorm refuses a single sample, so that one joins the micro-batch before
        batch = order[start:end].tolist()
        if self.lengths is not None:
            batch.sort(key=self.lengths.__getitem__, reverse=True)
        pieces = [Piece(place, first, batch[first - start : last - start]) for first, last in pairwise([*cuts, end])]
        return pieces if self.lengths is None else _mix_long_and_short(pieces, self.lengths)


def _mix_long_and_short(longest_first: list[Piece], lengths: Sequence[int]) -> list[Piece]:
    """A worker takes consecutive micro-batches, so any few of them should cost about the average."""
    left = deque((len(piece.indices) * int(lengths[piece.indices[0]]), piece) for piece in longest_first)
    mean = sum(cost for cost, _ in left) / len(left)
    mixed, excess = [], 0.0
    while left:
        cost, piece = left.pop() if excess > 0 else left.popleft()
        mixed.append(piece)
        excess += cost - mean
    return mixed


@lru_cache(maxsize=2)
def _shuffled(samples: int, seed: int) -> npt.NDArray[np.int64]:
    # Of NumPy's generators, only RandomState promises the same numbers in every version.
    return np.random.RandomState(seed).permutation(samples)
