"""Reading samples, each with the random numbers of its place in the run, so that any machine augments it alike.

Seeding takes longer than reading a sample from memory. So a fast dataset that has never drawn is read without seeds,
and watched. If it draws after all, those samples are read again with their seeds, as are all later ones.
"""

import math
import time
from collections.abc import Sequence
from typing import Any

from rdzv.data.draw_watch import DrawWatch
from rdzv.data.seeds import derive, reseed

TRIAL_SAMPLES = 64  # watched under their own seeds, so that a dataset that often draws is never read twice
SLOW_READ_SECONDS = 300e-6  # beside such a read, seeding costs little
FEWEST_WATCHED = 3  # fewer are seeded in less time
ANY_SEED = derive("no sample")


class SampleReader:
    def __init__(self, dataset: Any, seeds_last: bool) -> None:
        """`seeds_last`: what follows a read may draw, and does so from where the last sample has left off."""
        self._dataset = dataset
        self._seeds_last = seeds_last
        self._trials_left = TRIAL_SAMPLES
        self._fastest_seconds = math.inf
        self._needs_seeds = False

    def read(
        self, place: Sequence[int | str], positions: Sequence[int], indices: Sequence[int]
    ) -> tuple[list[Any], dict[int, Exception]]:
        """The samples, and by index the errors of those that could not be read."""
        samples: list[Any] = []
        errors: dict[int, Exception] = {}
        done, unseeded = 0, len(indices) - 1 if self._seeds_last else len(indices)
        while unseeded - done >= FEWEST_WATCHED and not self._needs_seeds:
            if self._trials_left:
                seed, end = derive(*place, positions[done]), done + 1
            else:
                seed, end = ANY_SEED, unseeded
            if watched := self._read_watched(seed, indices[done:end]):
                samples, errors, done = samples + watched[0], errors | watched[1], end
        for position, index in zip(positions[done:], indices[done:], strict=True):
            reseed(*place, position)
            self._read_into(samples, errors, [index])
        return samples, errors

    def _read_watched(self, seed: int, indices: Sequence[int]) -> tuple[list[Any], dict[int, Exception]] | None:
        """None if they have to be read again."""
        samples: list[Any] = []
        errors: dict[int, Exception] = {}
        with DrawWatch(seed) as watch:
            started = time.perf_counter()
            self._read_into(samples, errors, indices)
            seconds = time.perf_counter() - started
        self._needs_seeds = watch.saw_use
        if watch.saw_use and not self._trials_left:
            return None
        if self._trials_left:
            self._trials_left -= 1
            self._fastest_seconds = min(self._fastest_seconds, seconds)
            self._needs_seeds |= not self._trials_left and self._fastest_seconds > SLOW_READ_SECONDS
        return samples, errors

    def _read_into(self, samples: list[Any], errors: dict[int, Exception], indices: Sequence[int]) -> None:
        for index in indices:
            try:
                samples.append(self._dataset[index])
            except MemoryError:
                raise
            except Exception as error:
                errors[index] = error
