"""How the run is going: a bar on a terminal, and a plain line now and then anywhere else."""

import os
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console

import rdzv

LINE_EVERY_SECONDS = 10
STEPS_AVERAGED = 30


class Progress:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._recent: deque[tuple[float, int]] = deque(maxlen=STEPS_AVERAGED)  # seconds and samples
        self._line_due = 0.0
        console = Console(stderr=True)
        self._has_bar = console.is_terminal and os.environ.get("LOCAL_RANK", "0") == "0"
        columns = progress.BarColumn(bar_width=None), progress.TextColumn("{task.description}", markup=False)
        self._bar = progress.Progress(*columns, console=console, refresh_per_second=4, disable=not self._has_bar)
        self._task = self._bar.add_task("", total=steps, visible=False)

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            self._bar.stop()

    @property
    def samples_per_second(self) -> float:
        return sum(samples for _, samples in self._recent) / self._seconds

    def advance(self, step: rdzv.Step, samples: int, seconds: float, replica: rdzv.Replica | rdzv.Team) -> None:
        self._recent.append((seconds, samples))
        left = timedelta(seconds=round((self._steps - step.number) * self._seconds / len(self._recent)))
        status = (
            f"step {step.number}/{self._steps}  loss {step.metrics.get('loss', float('nan')):.4f}  "
            f"{self.samples_per_second:,.0f} samples/s  {left} left  {replica.nodes} node{'s' * (replica.nodes != 1)}"
        )
        if isinstance(replica, rdzv.Replica) and replica.nodes > 1 and replica.speedup:
            status += f"  {replica.speedup:.2f}x the fastest"
        if self._has_bar:
            self._bar.update(self._task, completed=step.number, description=status, visible=True)
        elif time.monotonic() >= self._line_due or step.number == self._steps:
            self._line_due = time.monotonic() + LINE_EVERY_SECONDS
            rdzv.say(status)

    @property
    def _seconds(self) -> float:
        return max(1e-9, sum(seconds for seconds, _ in self._recent))


def describe(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"val/{name} {value:.4f}" for name, value in metrics.items())
