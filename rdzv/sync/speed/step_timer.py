"""Timing a worker's steps, and acting on everyone's timings, which ride on each step's exchange."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from rdzv.base.console import plain_name, worker_name
from rdzv.group.base import Group
from rdzv.sync.modes import Mode
from rdzv.sync.speed.balance import Balance, Pace, Share, Stopwatch
from rdzv.sync.speed.profile import Spent
from rdzv.sync.speed.reporter import Reporter


class StepTimer:
    """For each step: `begin`, `computed`, `exchanged` and, once the weights are updated, `end`.

    A step's timings are `heard` in that step or, under a mode with a delay, in a later one.
    """

    def __init__(self, mode: Mode, log: Callable[[str, float], None], micro_batch: int | str | None) -> None:
        self.on_step: Callable[[Pace, int, float], None] = lambda pace, pieces, seconds: None
        """Hears of each training step: this worker's pace, the pieces of the whole batch, and the step's seconds."""
        self._micro_batch = micro_batch
        self._mode = mode
        self._log = log
        self._stopwatch = Stopwatch()
        self._reporter: Reporter | None = None
        self._lap_began = 0.0

    @property
    def speedup(self) -> float | None:
        return self._reporter.speedup if self._reporter else None

    def introduction(self) -> Any:
        """What this worker tells a new group. `join` takes one from each worker."""
        return [worker_name(), self._stopwatch.pace, self._micro_batch]

    def join(self, group: Group, introductions: Sequence[Any]) -> None:
        names, paces, sizes = zip(*introductions, strict=True)
        by_samples = len(set(sizes)) > 1 or "auto" in sizes
        self._balance = Balance(group.rank, [Pace(*pace) for pace in paces], by_samples)
        self._reporter = (
            Reporter([*map(plain_name, names)], group.nodes, self._mode, self._log) if group.size > 1 else None
        )
        self._last: Spent | None = None
        self._merge_seconds = 0.0

    def begin(self, is_evaluation: bool) -> Share:
        self._is_evaluation = is_evaluation
        self._lap()
        return self._balance.share(is_evaluation)

    def computed(self, pieces: int, packing: float, ahead: float) -> Any:
        """Returns this worker's timings, for the step's exchange."""
        self._spent = Spent(pieces, self._lap() - packing, packing, ahead=ahead)
        if self._is_evaluation:
            return None
        self._stopwatch.computed(pieces, self._spent.compute)
        last, self._last = self._last, None
        return [self._stopwatch.pace, pieces, last]

    def exchanged(self) -> None:
        self._spent = self._spent._replace(exchange=self._lap())

    def waited(self, seconds: float) -> None:
        """For an earlier step's reports, after the update. That is no part of this worker's own pace."""
        self._spent = self._spent._replace(exchange=self._spent.exchange + seconds)
        self._lap_began += seconds

    def heard(self, step: int, timings: Sequence[Any]) -> None:
        if not self._is_evaluation:
            paces, pieces, lasts = zip(*timings, strict=True)
            self._balance.observe([Pace(*pace) for pace in paces], sum(pieces))
            self._pieces = sum(pieces)
            if self._reporter and all(lasts):
                self._reporter.add(step - 1, [Spent(*last) for last in lasts], self._balance.latest)

    def failed(self) -> None:
        if not self._is_evaluation:
            self._stopwatch.disregard()

    def end(self) -> None:
        if not self._is_evaluation:
            update, spent = self._lap(), self._spent
            self._stopwatch.updated(update)
            self._stopwatch.idled(0 if spent.pieces else spent.exchange + update)
            self._last = spent._replace(compute=spent.compute + update, merge=self._merge_seconds)
            self.on_step(self._stopwatch.pace, self._pieces, self._last.seconds)

    def merged(self) -> None:
        self._merge_seconds = self._lap() / (1 if self._mode.merges_in_background else self._mode.settings.every)

    def between_steps(self, group: Group, why_all_train: Callable[[], str]) -> None:
        if self._reporter:
            self._reporter.report(group, why_all_train)

    def _lap(self) -> float:
        now = time.perf_counter()
        seconds, self._lap_began = now - self._lap_began, now
        return seconds
