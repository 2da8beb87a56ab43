"""Where things are kept on disk."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from rdzv.errors import RdzvError

_RUN_NAME = re.compile(r"\w([\w .=+,@-]{0,98}[\w=+@-])?")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def home() -> Path:
    """This machine's own folder, for what outlives a run."""
    chosen = os.environ.get("RDZV_HOME")
    return Path(chosen).expanduser() if chosen else platformdirs.user_data_path("rdzv", appauthor=False)


def check_run_name(name: str) -> str:
    """A run's name is a folder's name on every machine, and it may have come from the network."""
    if not _RUN_NAME.fullmatch(name) or _WINDOWS_DEVICE.fullmatch(name):
        raise RdzvError(
            f"{name!r} cannot name a run, because it must make a folder name on every system. "
            "Use up to 100 letters, digits, dots, dashes and underscores, and start with a letter or digit."
        )
    return name


@dataclass(frozen=True)
class RunFolder:
    """One run, laid out alike on the coordinator and on the nodes."""

    root: Path
    name: str

    def __post_init__(self) -> None:
        check_run_name(self.name)

    @property
    def path(self) -> Path:
        return self.root / "runs" / self.name

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def outbox(self) -> Path:
        return self.path / "outbox"
