"""The files that a shared name stands for."""

from pathlib import Path

from rdzv.base.errors import RdzvError
from rdzv.base.paths import is_portable, walk
from rdzv.formats.hub_messages import MOST_SHARED_FILES


def files_of(root: Path, name: str) -> dict[str, Path]:
    files = {name: root} if root.is_file() else {f"{name}/{relative}": path for relative, path in walk(root).items()}
    if not 0 < len(files) <= MOST_SHARED_FILES:
        raise RdzvError(f"{root} has {len(files):,} files. A shared folder must have from 1 to {MOST_SHARED_FILES:,}.")
    if unportable := [relative for relative in files if not is_portable(relative)]:
        raise RdzvError(f"{unportable[0]!r} cannot be a file's name on Windows. Rename it.")
    return files
