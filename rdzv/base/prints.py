"""Copying what a worker prints to its journal.

Python's own streams are wrapped. A pipe would also catch C code, but then nothing would see a terminal.
"""

import atexit
import os
import re
import sys
import time
from collections.abc import Iterable
from typing import Any, TextIO

from rdzv.base.console import count, is_logged, logged_already
from rdzv.base.journal import JOURNAL_VARIABLE, cause_of, note

LONGEST_LINE = 2000
BURST_CHARACTERS = 200_000
CHARACTERS_PER_SECOND = 1000  # after a burst
STAMP_CHARACTERS = 20  # what a line takes in a log besides its text
_IN_WORKER_VARIABLE = "RDZV_IN_WORKER"

_REDRAW = re.compile(r"\r|\x1b\[\d*A")  # to the start of the line, or up
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def start_copying() -> None:
    """As Python starts. Loader processes count, but not the programs that a worker runs, whose output may be data."""
    if _IN_WORKER_VARIABLE not in os.environ:
        os.environ[_IN_WORKER_VARIABLE] = "1"
        atexit.register(lambda: note("died", cause_of(getattr(sys, "last_value", None))))
    elif not any("from multiprocessing" in argument for argument in sys.orig_argv):
        return
    atexit.register(_limit.report_left_out)
    copy_prints()


def copy_prints() -> None:
    """Again whenever a progress bar may have put its own streams in the place of ours."""
    if JOURNAL_VARIABLE in os.environ:
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not None and not isinstance(stream, CopiedStream):
                setattr(sys, name, copied := CopiedStream(stream, _limit))
                atexit.register(copied.end_line)


class FloodLimit:
    """Passes lines on to the journal, as long as they stay within an allowance that grows with time."""

    def __init__(self) -> None:
        self._allowance = float(BURST_CHARACTERS)
        self._updated_at = time.monotonic()
        self._left_out = 0

    def add(self, line: str) -> None:
        now, cost = time.monotonic(), len(line) + STAMP_CHARACTERS
        self._allowance = min(BURST_CHARACTERS, self._allowance + (now - self._updated_at) * CHARACTERS_PER_SECOND)
        self._updated_at = now
        # A gap lasts until there is room for several lines. Else every other line would be about a gap.
        if self._allowance < (5 * LONGEST_LINE if self._left_out else cost):
            self._left_out += 1
            return
        self.report_left_out()
        self._allowance -= cost
        note("printed", line)

    def report_left_out(self) -> None:
        if self._left_out:
            note("printed", f"[{count(self._left_out, 'line')} left out, as they came too fast]")
            self._left_out = 0


_limit = FloodLimit()


class CopiedStream:
    """Of a line that is drawn again and again, as a progress bar is, only the last state is copied."""

    def __init__(self, stream: TextIO, limit: FloodLimit) -> None:
        self.__wrapped__ = stream
        self._limit = limit
        self._line = ""
        self._is_redrawn = False  # by the next text, unless the line ends first

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def write(self, text: str) -> int:
        if isinstance(text, str) and not is_logged.get():  # libraries write bytes to see if a stream takes them
            *ended, rest = text.split("\n")
            for each in ended:
                self._draw(each)
                self.end_line()
            self._draw(rest)
        with logged_already():  # the stream may lead to another of these
            return self.__wrapped__.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def end_line(self) -> None:
        line, self._line = self._line.rstrip(), ""
        if line:
            self._limit.add(line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}...")

    def _draw(self, text: str) -> None:
        for number, piece in enumerate(_REDRAW.split(text)):
            self._is_redrawn |= number > 0
            if visible := _ESCAPE.sub("", piece):
                self._line = (visible if self._is_redrawn else self._line + visible)[: LONGEST_LINE + 1]
                self._is_redrawn = False
