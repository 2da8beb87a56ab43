"""Ctrl-C, or `rdzv stop`, as a request to leave after the present step."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from rdzv.base.console import current_console


class LeaveRequest:
    def __init__(self, is_ordered: Callable[[], bool]) -> None:
        self._is_ordered = is_ordered
        self.signal: int | None = None
        self._previous: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return self.is_urgent() or self._is_ordered()

    def is_urgent(self) -> bool:
        return self.signal is not None

    def exit(self) -> SystemExit:
        return SystemExit(128 + self.signal if self.signal else 0)

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                # Under nohup, a closed terminal is meant to change nothing.
                if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._receive)

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.signal == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C, which torchrun passes on as SIGTERM, does not wait
        self.signal = number
        if number == signal.SIGINT and not current_console.get().muted:
            with suppress(OSError):  # not `say`: we may have interrupted it
                os.write(2, b"Leaving after this step, if one is under way. Ctrl-C again stops at once.\n")
