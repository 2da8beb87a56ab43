"""How the run is going: a bar on a terminal, and a plain line now and then anywhere else."""

import inspect
import os
import sys
import time
from collections import deque
from datetime import timedelta

from rich import progress
from rich.console import Console

import rdzv

LINE_EVERY_SECONDS = 10
REDRAWS_PER_SECOND = 4
STEPS_AVERAGED = 30


class Progress:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._recent_seconds: deque[float] = deque(maxlen=STEPS_AVERAGED)
        self._recent_samples: deque[int] = deque(maxlen=STEPS_AVERAGED)
        self._due = 0.0  # when the status is shown next
        console = Console(file=inspect.unwrap(sys.stderr))  # type: ignore[arg-type]  # past the copy for `rdzv logs`
        self._has_bar = console.is_terminal and os.environ.get("LOCAL_RANK", "0") == "0"
        columns = progress.BarColumn(bar_width=None), progress.TextColumn("{task.description}", markup=False)
        self._bar = progress.Progress(
            *columns, console=console, refresh_per_second=REDRAWS_PER_SECOND, disable=not self._has_bar
        )
        self._task = self._bar.add_task("", total=steps, visible=False)

    def start(self) -> None:
        if self._has_bar:
            self._bar.start()

    def stop(self) -> None:
        if self._has_bar:
            self._bar.stop()

    @property
    def samples_per_second(self) -> float:
        return sum(self._recent_samples) / self._seconds

    def advance(self, step: rdzv.Step, samples: int, seconds: float, worker: rdzv.Replica | rdzv.Team) -> None:
        self._recent_seconds.append(seconds)
        self._recent_samples.append(samples)
        if time.monotonic() < self._due and step.number < self._steps:
            return
        self._due = time.monotonic() + (1 / REDRAWS_PER_SECOND if self._has_bar else LINE_EVERY_SECONDS)
        left = timedelta(seconds=round((self._steps - step.number) * self._seconds / len(self._recent_seconds)))
        nodes = "1 node" if worker.nodes == 1 else f"{worker.nodes} nodes"
        status = (
            f"step {step.number}/{self._steps}  loss {step.metrics.get('loss', float('nan')):.4f}  "
            f"{self.samples_per_second:,.0f} samples/s  {left} left  {nodes}"
        )
        if isinstance(worker, rdzv.Replica) and worker.nodes > 1 and worker.speedup:
            status += f"  {worker.speedup:.2f}x the fastest"
        if self._has_bar:
            self._bar.update(self._task, completed=step.number, description=status, visible=True)
        else:
            rdzv.say(status)

    @property
    def _seconds(self) -> float:
        return max(1e-9, sum(self._recent_seconds))
