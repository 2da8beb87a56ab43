"""Sharing a step's pieces by speed. A piece is a micro-batch or, where their sizes differ, a few samples.

Each worker times itself and tells the others. All compute the same shares from those times.
"""

import heapq
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

STEPS_REMEMBERED = 3  # the median then ignores one odd step, and follows the second
CLEAR_GAIN = 0.15  # shares change at once if that saves this fraction of a step's time
SMALL_GAIN, SMALL_GAIN_STEPS = 0.02, 8  # a smaller saving has to last for this many steps
SETTLING_STEPS = 1 + STEPS_REMEMBERED  # but not in a group's first steps, whose shares rest on fewer times
IDLE_PIECES_BEFORE_TRIAL = 50  # so that timing an idle worker again costs the others at most 2%


class Pace(NamedTuple):
    """How many seconds a worker needs."""

    per_piece: float = 0.0  # 0: not known yet
    per_step: float = 0.0  # for the update
    wants_trial: bool = False  # it is new or has had no work for long, and may be faster than it seems

    def seconds_for(self, pieces: int) -> float:
        return self.per_step + pieces * self.per_piece


@dataclass(frozen=True)
class Share:
    """A worker's part of the work. Equal shares give equal answers, so a loader can fetch ahead."""

    _rank: int = 0
    _paces: tuple[Pace, ...] = (Pace(1),)
    by_samples: bool = False
    """The workers have no micro-batch size in common, so a loader cuts the batch finer before it shares it out."""

    def __call__(self, pieces: int) -> range:
        """Which of a step's `pieces` micro-batches are this worker's. It may be none."""
        counts = allocate(self._paces, pieces)
        first = sum(counts[: self._rank])
        return range(first, first + counts[self._rank])


@lru_cache(maxsize=16)
def allocate(paces: tuple[Pace, ...], pieces: int) -> tuple[int, ...]:
    """Each worker's number of pieces. A piece goes to whoever would finish it first, which gives the shortest step."""
    counts = [0] * len(paces)
    queue = [(0 if pace.wants_trial else pace.seconds_for(1), rank) for rank, pace in enumerate(paces)]
    heapq.heapify(queue)
    for _ in range(pieces):
        rank = queue[0][1]
        counts[rank] += 1
        heapq.heapreplace(queue, (paces[rank].seconds_for(counts[rank] + 1), rank))
    return tuple(counts)


def step_seconds(paces: Sequence[Pace], counts: Sequence[int]) -> float:
    return max(pace.seconds_for(count) for pace, count in zip(paces, counts, strict=True))


def best_seconds(paces: Sequence[Pace], pieces: int) -> float:
    settled = tuple(pace._replace(wants_trial=False) for pace in paces)
    return step_seconds(settled, allocate(settled, pieces))


class _Recent(NamedTuple):
    seconds: tuple[float, ...] = ()
    median: float = 0.0

    def adding(self, seconds: float) -> "_Recent":
        latest = (*self.seconds, seconds)[-STEPS_REMEMBERED:]
        return _Recent(latest, statistics.median_low(latest))


class Stopwatch:
    """Measures this worker's pace. It is kept across regroups."""

    def __init__(self) -> None:
        self._per_piece = self._per_step = _Recent()
        self._steps_timed = 0
        self._before_last = self._per_piece, self._steps_timed
        self._idle_seconds = 0.0

    @property
    def pace(self) -> Pace:
        per_piece = self._per_piece.median
        # A first step starts loaders, compiles and fills caches. Its time serves only until there is a second.
        wants_trial = self._steps_timed < 2 or self._idle_seconds >= IDLE_PIECES_BEFORE_TRIAL * per_piece
        return Pace(per_piece, self._per_step.median, wants_trial)

    def computed(self, pieces: int, seconds: float) -> None:
        self._before_last = self._per_piece, self._steps_timed
        if pieces:
            self._per_piece = (_Recent() if self.pace.wants_trial else self._per_piece).adding(seconds / pieces)
            self._idle_seconds = 0.0
            self._steps_timed += 1

    def disregard(self) -> None:
        """The step failed, perhaps because this machine slept in it. That says nothing of its speed."""
        self._per_piece, self._steps_timed = self._before_last

    def updated(self, seconds: float) -> None:
        if self._steps_timed > 1:
            self._per_step = self._per_step.adding(seconds)

    def idled(self, seconds: float) -> None:
        self._idle_seconds += seconds


class Balance:
    """One group's shares."""

    def __init__(self, rank: int, paces: Sequence[Pace], by_samples: bool = False) -> None:
        self._rank = rank
        self._by_samples = by_samples
        self.latest = self._current = _with_guesses(paces)
        self._steps = self._steps_with_gain = 0

    def share(self, is_evaluation: bool) -> Share:
        """An evaluation has more pieces than a step, so it can follow differences that a step cannot."""
        paces = tuple(Pace(pace.per_piece) for pace in self.latest) if is_evaluation else self._current
        return Share(self._rank, paces, self._by_samples)

    def observe(self, paces: Sequence[Pace], pieces: int) -> None:
        self.latest = _with_guesses(paces)
        if len(paces) == 1:
            return
        present = step_seconds(self.latest, allocate(self._current, pieces))
        gain = 1 - best_seconds(self.latest, pieces) / present if present else 0
        self._steps_with_gain = self._steps_with_gain + 1 if gain > SMALL_GAIN else 0
        self._steps += 1
        has_lasted = self._steps_with_gain >= (SMALL_GAIN_STEPS if self._steps > SETTLING_STEPS else 1)
        trials_change = [pace.wants_trial for pace in self.latest] != [pace.wants_trial for pace in self._current]
        if trials_change or gain > CLEAR_GAIN or has_lasted:
            self._current, self._steps_with_gain = self.latest, 0


def _with_guesses(paces: Sequence[Pace]) -> tuple[Pace, ...]:
    """Until it has been timed, a worker counts as the slowest of the others."""
    slowest = max(pace.per_piece for pace in paces) or 1.0
    return tuple(pace if pace.per_piece else pace._replace(per_piece=slowest) for pace in paces)
