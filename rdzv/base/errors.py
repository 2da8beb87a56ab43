"""The errors that cross module borders."""

from typing import NamedTuple

DISK_FIX = "Make room on that disk, or make it writable."


class RdzvError(Exception):
    """A mistake that the user can fix. Its text names the cause and the fix, and it shows no traceback."""


class Unreachable(RdzvError):
    """etcd or the hub gave no answer. Worth another try."""


class DiskError(Unreachable):
    """A disk is full, read-only or failing. Worth another try, though the user may have to make room first."""


class Diverged(RdzvError):
    """The training has turned to NaN. Every worker raises it at the same step."""


def diverged(what: str) -> Diverged:
    return Diverged(
        f"{what} No checkpoint holds that step.\n"
        "Try a lower learning rate, a warm-up or gradient clipping, and check the data for NaN."
    )


class NotPaired(RdzvError):
    """The coordinator does not know this machine, and no right code was given."""


class GenerationBroken(RuntimeError):
    """The members of this generation can no longer work together, and must regroup."""


class Cause(NamedTuple):
    """Why something does not work, and how to fix it."""

    what: str
    fix: str

    def __str__(self) -> str:
        return f"{self.what}.\n{self.fix}"
