"""A task that a thread repeats until it succeeds."""

import threading
import time
from collections.abc import Callable

from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts


class Retrying:
    def __init__(self, attempt: Callable[[], bool], on_close: Callable[[], None]) -> None:
        """`attempt` says if it succeeded. Both are called on the one thread."""
        self._attempt = attempt
        self._on_close = on_close
        self._changed = threading.Condition()
        self._requested = self._done = 0
        self._closed = False
        self._is_stuck = False
        start_thread(self._run, "rdzv-upload")

    @property
    def is_under_way(self) -> bool:
        """As opposed to done, or stuck."""
        return self._done < self._requested and not self._is_stuck

    def request(self) -> None:
        """Only an attempt that starts after this call satisfies it."""
        with self._changed:
            self._requested += 1
            self._changed.notify_all()

    def note_progress(self) -> None:
        """The present attempt is getting somewhere, though the last one failed."""
        self._is_stuck = False

    def wait(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._done == self._requested, seconds)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._done < self._requested or self._closed)
                if self._closed:
                    break
                requested = self._requested
            self._is_stuck = not self._attempt()
            if self._is_stuck:
                time.sleep(timeouts.retry)
                continue
            with self._changed:
                self._done = requested
                self._changed.notify_all()
        self._on_close()
