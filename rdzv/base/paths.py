"""Where things are kept on disk."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.base.identity import digest

SERVE_LOCK = "serve.lock"  # a folder that has this file is a coordinator's
SERVE_ACCESS = "serve.json"  # how to reach the coordinator that serves this folder; written anew at each start
SERVE_TOKEN = "token"  # holds the pairing code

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


def is_portable(relative: str) -> bool:
    """Whether this path, with slashes, stays inside its folder and can be made on every system."""
    part_pattern = re.compile(r'[^\x00-\x1f<>:"\\|?*]*[^\x00-\x1f<>:"\\|?*. ]')
    return all(part_pattern.fullmatch(part) and not _WINDOWS_DEVICE.fullmatch(part) for part in relative.split("/"))


def walk(root: Path, leaving_out: Collection[str] = ()) -> dict[str, Path]:
    """The files that may go to another machine, by their relative paths: nothing hidden, and no coordinator's keys."""
    found: dict[str, Path] = {}
    for folder, folders, files in os.walk(root):
        if SERVE_LOCK in files:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in leaving_out)
        for link in filter(Path.is_symlink, (Path(folder, name) for name in folders)):
            say(f"Left out {link}, which is a link to a folder.")
        paths = [Path(folder, name) for name in sorted(files) if not name.startswith(".")]
        found |= {path.relative_to(root).as_posix(): path for path in paths if path.is_file()}
    return found


def fit_for_a_run(text: str) -> str:
    """The text if it can name a run, or else something like it that no other text gives."""
    if _RUN_NAME.fullmatch(text) and not _WINDOWS_DEVICE.fullmatch(text):
        return text
    safe = re.sub(r"^\W|[^\w.=+,@-]", "_", text)[:90]
    return f"{'_' if not safe or _WINDOWS_DEVICE.fullmatch(safe) else ''}{safe}-{digest(text, 8)}"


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
    def parts(self) -> Path:
        return self.path / "parts"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def crash(self) -> Path:
        return self.path / "crash.json"

    @property
    def outbox(self) -> Path:
        return self.path / "outbox"
