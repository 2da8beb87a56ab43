"""What a worker tells its torchrun: its prints, the run that it is in, and why it failed.

Each process appends lines of JSON to a file of its own, so what it has written outlives even a kill.
Workers load this as Python starts: keep it light.
"""

import json
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from rdzv.base.console import worker_name
from rdzv.base.errors import RdzvError

JOURNAL_VARIABLE = "RDZV_JOURNAL"  # the folder of the files

Event = Literal["printed", "joined", "left", "died"]


class Entry(NamedTuple):
    time: float
    worker: str
    event: Event
    text: str  # printed: the line. joined: the run. left and died: the cause, if it was an error.
    steps: int  # joined: the run's length


def note(event: Event, text: str = "", steps: int = 0) -> None:
    """Does nothing under another launcher."""
    if folder := os.environ.get(JOURNAL_VARIABLE):
        with suppress(OSError), Path(folder, str(os.getpid())).open("a", encoding="ascii") as file:
            file.write(json.dumps(Entry(time.time(), worker_name(), event, text, steps)) + "\n")


def cause_of(error: BaseException | None) -> str:
    """Empty for an exit that was asked for."""
    if error is None or isinstance(error, SystemExit | KeyboardInterrupt):
        return ""
    return str(error) if isinstance(error, RdzvError) else "".join(traceback.format_exception_only(error)).strip()


class JournalReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read_bytes: dict[Path, int] = {}

    def new_entries(self) -> list[Entry]:
        """Of all processes, since the last call."""
        return sorted(
            (entry for path in self._folder.glob("*") for entry in self._new_in(path)), key=lambda entry: entry.time
        )

    def _new_in(self, path: Path) -> Iterator[Entry]:
        start = self._read_bytes.get(path, 0)
        with suppress(OSError), path.open("rb") as file:
            file.seek(start)
            whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
            self._read_bytes[path] = start + len(whole_lines)
            for line in whole_lines.splitlines():
                with suppress(ValueError, TypeError):  # cut short by a full disk
                    yield Entry(*json.loads(line))
