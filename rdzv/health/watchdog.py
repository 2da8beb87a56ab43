"""Timing a worker's own code, and acting when `verdict` finds that it has taken far too long."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

from rdzv.base.console import current_console, say
from rdzv.base.failures import Failure
from rdzv.base.threads import start_thread
from rdzv.health import verdict
from rdzv.health.pulse import IN_LIBRARY, TICK_SECONDS, Activity, Pulse, Work
from rdzv.health.verdict import Durations
from rdzv.torch_private import is_compiling

COMPILER_SLACK = 60  # torch.compile starts over at any step that brings a new shape


class Watchdog:
    """Time is counted in ticks, so that a machine's sleep is not taken for a hang.

    While a call holds the GIL there are none, and torchrun counts instead, if it shares the pulse.
    """

    def __init__(self, was_dropped: Callable[[], bool], run_has_ended: Callable[[], bool]) -> None:
        self._was_dropped = was_dropped
        self._run_has_ended = run_has_ended
        self._thread_id = threading.get_ident()
        self._work: Work | None = None
        self._pulse = Pulse()
        self._on_overdue: Callable[[], object] = self._say_where
        self._has_acted = False
        self.history: dict[Work, Durations] = {}
        self._longest_in_first_time: dict[Work, float] = {}  # pauses can split a first time into pieces
        self._closed = threading.Event()
        start_thread(self._keep_watching, "rdzv-watchdog")

    def share(self, pulse: Pulse, member_id: str) -> None:
        self._pulse = pulse
        self.begin(self._work)
        pulse.pid = 0  # so that torchrun never pairs this id with the process that was here before
        pulse.member_id = member_id.encode()
        pulse.pid = os.getpid()

    def begin(self, work: Work | None) -> None:
        """None: the user's code is not running."""
        pulse = self._pulse
        pulse.ticked_seconds, pulse.held_before, pulse.tick_seconds = 0, pulse.held_seconds, TICK_SECONDS
        pulse.work, pulse.is_first_time = (work or "").encode(), work not in self.history
        pulse.deadline = verdict.deadline(work, self.history)
        self._work, self._has_acted = work, False

    def made_progress(self) -> None:
        """One piece of the present work is done, which teaches how long such pieces take."""
        if work := self._work:
            if work in self.history:
                if not self._pulse.seconds and self.history[work].longest is not None:
                    return  # it took less than a tick, so there is nothing to learn or to reset
                self._learn_longest(work)
            else:
                self.history[work] = Durations(self._pulse.seconds, self._longest_in_first_time.pop(work, None))
            self.begin(work)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While the user's code waits for other workers."""
        with self._interrupted_by(None):
            yield

    @contextmanager
    def watching_library(self, on_hang: Callable[[], None], first_time: bool) -> Iterator[None]:
        """While the user's code waits for a library, which `on_hang` can end."""
        if first_time:
            self.history.pop(IN_LIBRARY, None)
        with self._interrupted_by(IN_LIBRARY):
            self._on_overdue = partial(start_thread, on_hang, "rdzv-on-hang")  # it may block or raise
            try:
                yield
            finally:
                self._on_overdue = self._say_where
            self._learn_longest(IN_LIBRARY)  # a first time counts too, as the next call may be a trivial one
            self.made_progress()

    def activity(self) -> Activity:
        work = self._work
        seconds = self._pulse.seconds if work else 0.0
        return Activity(work, seconds, verdict.deadline(work, self.history), work not in self.history)

    def close(self) -> None:
        self._closed.set()
        self._pulse.pid = 0

    @contextmanager
    def _interrupted_by(self, other: Work | None) -> Iterator[None]:
        if work := self._work:
            self._learn_longest(work)
        self.begin(other)
        try:
            yield
        finally:
            self.begin(work)

    def _learn_longest(self, work: Work) -> None:
        seconds = self._pulse.seconds
        if durations := self.history.get(work):
            self.history[work] = durations._replace(longest=max(durations.longest or 0, seconds))
        else:
            self._longest_in_first_time[work] = max(self._longest_in_first_time.get(work, 0), seconds)

    def _keep_watching(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            self._tick()
            if (activity := self.activity()).work is None:
                continue
            state = verdict.judge_own_work(
                activity, was_dropped=self._was_dropped(), run_has_ended=self._run_has_ended()
            )
            if state != "well" and not self._has_acted:
                self._has_acted = True
                self._on_overdue()
            if state == "must exit":
                Failure(f"{self._describe()}\nThe others went on without it.", restart_may_help=True).report()
                os._exit(1)  # the training thread is stuck, so nothing gentler can work

    def _tick(self) -> None:
        pulse = self._pulse
        pulse.ticks += 1
        if self._work:
            pulse.tick_seconds = TICK_SECONDS / (COMPILER_SLACK if is_compiling(self._frame()) else 1)
            pulse.ticked_seconds += pulse.tick_seconds
        else:  # a wait for peers may last, so then only one unbroken hold of the GIL counts
            pulse.held_before = pulse.held_seconds

    def _say_where(self) -> None:
        current_console.get().muted = False
        say(self._describe())

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread_id)

    def _describe(self) -> str:
        work, seconds, _, _ = self.activity()
        stack = "".join(traceback.format_stack(self._frame(), limit=6)).rstrip()
        return f"This worker has been {work} for {seconds:.0f} s, far longer than usual. It is at:\n{stack}"
