"""Memory that a worker shares with its torchrun, which can read it while a call holds the worker's GIL."""

import ctypes
import mmap
import os
import secrets
import sys
import tempfile
from contextlib import suppress
from typing import Final, Literal, NamedTuple

TICK_SECONDS = 0.25
_NAME = "rdzv-pulses"

Work = Literal[
    "setting up", "training", "waiting for its device", "updating", "evaluating", "reporting", "waiting for a library"
]
IN_LIBRARY: Final = "waiting for a library"


class Activity(NamedTuple):
    """What a worker's own code is doing, as told to its peers."""

    work: Work | None
    seconds: float
    deadline: float
    is_first_time: bool


def activity_key(member_id: str) -> str:
    return f"workers/activity/{member_id}"


class Pulse(ctypes.Structure):
    """torchrun writes `held_seconds`, and the worker writes the rest, so no lock is needed."""

    _fields_ = (
        ("pid", ctypes.c_int64),  # 0 while no run is open
        ("ticks", ctypes.c_int64),  # of a thread that needs the GIL
        ("held_seconds", ctypes.c_double),  # for which the process has run without a tick, in all
        ("held_before", ctypes.c_double),  # that total when the present work began
        ("ticked_seconds", ctypes.c_double),  # since then
        ("tick_seconds", ctypes.c_double),  # what a tick counts for, which is less in torch's compiler
        ("deadline", ctypes.c_double),
        ("is_first_time", ctypes.c_bool),
        ("work", ctypes.c_char * 32),
        ("member_id", ctypes.c_char * 32),
    )

    @property
    def seconds(self) -> float:
        return float(self.ticked_seconds + self.held_seconds - self.held_before)

    @property
    def activity(self) -> Activity:
        return Activity(self.work.decode() or None, self.seconds, self.deadline, self.is_first_time)


class Pulses:
    """One for each of a node's workers, by local rank. A worker opens its own by `name`."""

    def __init__(self, workers: int) -> None:
        size = workers * ctypes.sizeof(Pulse)
        if sys.platform == "win32":
            self.name = f"{_NAME}-{secrets.token_hex(6)}"
            self._mapping = _map(self.name, size)  # the first to open it sets its size
        elif hasattr(os, "memfd_create"):  # needs no disk, and leaves nothing behind after a kill
            self.name = f"/proc/{os.getpid()}/fd/{os.memfd_create(_NAME)}"
            os.truncate(self.name, size)
        else:
            self._file = tempfile.NamedTemporaryFile(prefix=_NAME, buffering=0)  # noqa: SIM115
            self._file.write(bytes(size))
            self.name = self._file.name
        self.each = [open_pulse(self.name, rank) for rank in range(workers)]


def open_pulse(name: str, local_rank: int) -> Pulse:
    """If the memory is out of reach, as from inside a container, the result is not shared."""
    offset = local_rank * ctypes.sizeof(Pulse)
    with suppress(OSError, ValueError):
        if _NAME in os.path.realpath(name):
            return Pulse.from_buffer(_map(name, offset + ctypes.sizeof(Pulse)), offset)
    return Pulse()


def _map(name: str, size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=name)
    with open(name, "r+b") as file:
        return mmap.mmap(file.fileno(), size)
