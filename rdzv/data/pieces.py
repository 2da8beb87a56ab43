"""Cutting a step's batch into micro-batches, and which of them are one worker's."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

from rdzv.sync.speed.balance import Share

MOST_RANGES = 64  # of a batch that is shared out by samples


@dataclass(frozen=True)
class Piece:
    """Some samples of a step, before they are loaded."""

    place: tuple[int | str, ...]  # where in the run they are, which seeds them and their dropout
    first: int  # the position of the first in the epoch
    indices: list[int]  # in the dataset
    scattered: Sequence[int] = ()  # the positions of all, if they do not follow each other

    @property
    def positions(self) -> Sequence[int]:
        return self.scattered or range(self.first, self.first + len(self))

    def __len__(self) -> int:
        return len(self.indices)

    def part(self, start: int, end: int) -> "Piece":
        return Piece(self.place, self.positions[start], self.indices[start:end], self.scattered[start:end])

    def singles(self) -> list["Piece"]:
        return [self.part(start, start + 1) for start in range(len(self))]

    def with_sample(self, index: int, position: int) -> "Piece":
        return Piece(self.place, self.first, [*self.indices, index], [*self.positions, position])


def cut(batch: Piece, size: int, lengths: Sequence[int] | None = None) -> list[Piece]:
    """Stored runs depend on these cuts, as each micro-batch seeds its dropout from its first position."""
    if 0 < len(batch) <= size:
        return [batch]
    starts = list(range(0, len(batch), size))
    if size > 1 and len(starts) > 1 and starts[-1] == len(batch) - 1:
        starts.pop()  # BatchNorm refuses a single sample, so that one joins the micro-batch before
    pieces = [batch.part(start, end) for start, end in pairwise([*starts, len(batch)])]
    return pieces if lengths is None else _mix_long_and_short(pieces, lengths)


def own_pieces(
    micro_batches: list[Piece], share: Share, size: int | None, lengths: Sequence[int] | None = None
) -> tuple[range, list[Piece]]:
    """Which of the pieces that all workers cut are this worker's, and their samples in micro-batches of `size`.

    Without a size, it takes those pieces as they are.
    """
    common = micro_batches
    if share.by_samples:
        batch = joined(micro_batches)
        common = cut(batch, max(2, ceil(len(batch) / MOST_RANGES)), lengths)
    numbers = share(len(common))
    own = common[numbers.start : numbers.stop]
    return numbers, _cut_evenly(joined(own), size) if own and size else own


def joined(pieces: list[Piece]) -> Piece:
    """By position, which brings samples of similar length together again."""
    ordered = sorted(pieces, key=lambda piece: piece.first)
    positions = [position for piece in ordered for position in piece.positions]
    return Piece(ordered[0].place, positions[0], [index for piece in ordered for index in piece.indices], positions)


def _cut_evenly(samples: Piece, most: int) -> list[Piece]:
    count = ceil(len(samples) / most)
    if most > 1:
        count = max(1, min(count, len(samples) // 2))  # no single sample
    return [samples.part(*ends) for ends in pairwise(len(samples) * number // count for number in range(count + 1))]


def _mix_long_and_short(longest_first: list[Piece], lengths: Sequence[int]) -> list[Piece]:
    """A worker takes consecutive pieces, so any few of them should cost about the average."""
    left = deque((len(piece) * int(lengths[piece.indices[0]]), piece) for piece in longest_first)
    mean = sum(cost for cost, _ in left) / len(left)
    mixed, excess = [], 0.0
    while left:
        cost, piece = left.pop() if excess > 0 else left.popleft()
        mixed.append(piece)
        excess += cost - mean
    return mixed
