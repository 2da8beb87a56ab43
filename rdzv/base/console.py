"""Messages for the person at the terminal."""

import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
LONGEST_NAME = 200
REMIND_SECONDS = 120.0


def _write_to_stderr(text: str) -> None:
    # A closed terminal must not end a run. stderr escapes whatever a cp1252 console cannot show.
    with suppress(OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()


@dataclass
class Console:
    """A process has one. Tests that run several workers in one process give each its own."""

    name: str = ""  # by default the host's
    write: Callable[[str], None] = _write_to_stderr
    listeners: list[Callable[[str], None]] = field(default_factory=list)
    muted: bool = False  # a node's workers share a terminal, so only the first one speaks
    latest_wait: tuple[str, float] = ("", 0.0)  # its reason, and when that was given
    warned_at: dict[str, float] = field(default_factory=dict)


current_console = ContextVar("console", default=Console())  # noqa: B039
is_logged = ContextVar("is_logged", default=False)  # whether the text that is being written is in the run's log


@contextmanager
def logged_already() -> Iterator[None]:
    token = is_logged.set(True)
    try:
        yield
    finally:
        is_logged.reset(token)


def plain(text: str) -> str:
    """Make control characters visible: names from other machines must not steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


@lru_cache(maxsize=1024)  # a curve's tag comes again at every step
def plain_name(name: str) -> str:
    """A name from another machine must not pass for a line of its own, either."""
    return plain(name).replace("\n", r"\n").replace("\t", " ")[:LONGEST_NAME]


def say(message: str) -> None:
    """Print a message, and add it to the log of the open run."""
    message = plain(message)
    console = current_console.get()
    if not console.muted:
        with logged_already() if console.listeners else nullcontext():
            console.write(message + "\n")
    for listener in tuple(console.listeners):
        listener(message)


def warn(message: str) -> None:
    """For trouble that a retry meets again and again: said at once, and then as a reminder."""
    now, warned_at = time.monotonic(), current_console.get().warned_at
    if message not in warned_at or now - warned_at[message] > REMIND_SECONDS:
        warned_at[message] = now
        say(f"Warning: {message}")


class Waiting:
    """Says what a wait is for: once it has lasted a moment, when the reason changes, and as a reminder."""

    def __init__(self, quiet_seconds: float = 1.0, remind_seconds: float = REMIND_SECONDS) -> None:
        self._quiet_seconds = quiet_seconds
        self._remind_seconds = remind_seconds
        self._reason = ""
        self._due = 0.0
        self._said, self._said_at = "", 0.0

    def because(self, reason: str) -> None:
        now = time.monotonic()
        current_console.get().latest_wait = reason, now
        if reason != self._reason:
            self._reason, self._due = reason, now + self._quiet_seconds
        is_repeat = reason == self._said and now < self._said_at + self._remind_seconds
        if now >= self._due and not is_repeat:
            say(reason)
            self._said, self._said_at = reason, now


def present_wait() -> str:
    """What this process is waiting for, if anything. A wait gives its reason again and again."""
    reason, given_at = current_console.get().latest_wait
    return reason if time.monotonic() - given_at < 1 else ""


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def worker_name() -> str:
    host = current_console.get().name or socket.gethostname()
    has_siblings = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
    return f"{host}/{local_rank()}" if has_siblings else host


def local_rank() -> int:
    """A script that calls `rdzv.elastic` has it under another name, where Accelerate does not see it."""
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("RDZV_LOCAL_RANK") or 0)
