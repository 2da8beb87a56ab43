"""Notices when the user's code takes far longer than it ever has."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from rdzv.base.console import current_console, say
from rdzv.base.failures import Failure
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.health.pulse import TICK_SECONDS, Activity, Pulse, Work
from rdzv.torch_private import is_compiling

SLACK = 10  # times the longest seen
COMPILER_SLACK = 60  # torch.compile starts over at any step that brings a new shape
DEADLINES_BEFORE_EXIT = 6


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
        self._told = False
        self._first: dict[Work, float] = {}
        self._longest: dict[Work, float] = {}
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
        self._work, self._told, pulse = work, False, self._pulse
        pulse.ticked_seconds, pulse.held_before, pulse.tick_seconds = 0, pulse.held_seconds, TICK_SECONDS
        pulse.work, pulse.is_first_time = (work or "").encode(), work not in self._first
        pulse.deadline = self._deadline() if work else timeouts.hang_first_time_with_peer

    def made_progress(self) -> None:
        """One piece of the present work is done, which teaches how long such pieces take."""
        if work := self._work:
            if work in self._first:
                self._longest[work] = max(self._longest.get(work, 0), self._seconds)
            self._first.setdefault(work, self._seconds)
            self.begin(work)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While the user's code waits for other workers."""
        if work := self._work:
            self._longest[work] = max(self._longest.get(work, 0), self._seconds)
        self.begin(None)
        try:
            yield
        finally:
            self.begin(work)

    @property
    def is_overdue(self) -> bool:
        return self._seconds > self._deadline()

    def activity(self) -> Activity:
        return Activity(self._work, self._seconds, self._deadline(), self._work not in self._first)

    def is_hung(self, peer: Activity) -> bool:
        """A peer that does something for the first time has learnt no deadline, so our first time sets it."""
        if peer.is_first_time and peer.work in self._first:
            return peer.seconds > max(timeouts.hang_first_time_with_peer, SLACK * self._first[peer.work])
        return peer.seconds > peer.deadline

    def close(self) -> None:
        self._closed.set()
        self._pulse.pid = 0

    @property
    def _seconds(self) -> float:
        return self._pulse.seconds if self._work else 0.0

    def _deadline(self) -> float:
        work = self._work
        if work not in self._first:
            return timeouts.hang_first_time
        # Setting up comes again hours later, when what it reads has left the caches.
        shortest = timeouts.hang_first_time_with_peer if work == "setting up" else timeouts.hang
        return max(shortest, SLACK * self._longest.get(work, self._first[work]))

    def _keep_watching(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            pulse = self._pulse
            pulse.ticks += 1
            if self._work:
                pulse.tick_seconds = TICK_SECONDS / (COMPILER_SLACK if is_compiling(self._frame()) else 1)
                pulse.ticked_seconds += pulse.tick_seconds
            else:  # a wait for peers may last, so then only one unbroken hold of the GIL counts
                pulse.held_before = pulse.held_seconds
            if not self.is_overdue:
                continue
            if not self._told:
                self._told, current_console.get().muted = True, False
                say(self._describe())
            hopeless = self._was_dropped() and self._seconds > DEADLINES_BEFORE_EXIT * self._deadline()
            if hopeless or self._run_has_ended():
                Failure(f"{self._describe()}\nThe others went on without it.", restart_may_help=True).report()
                os._exit(1)  # the training thread is stuck, so nothing gentler can work

    def _frame(self) -> FrameType | None:
        return sys._current_frames().get(self._thread_id)

    def _describe(self) -> str:
        stack = "".join(traceback.format_stack(self._frame(), limit=6)).rstrip()
        return f"This worker has been {self._work} for {self._seconds:.0f} s, far longer than usual. It is at:\n{stack}"
