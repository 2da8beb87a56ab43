"""Tensors that stay the same from one checkpoint to the next. Each is stored once, in a file named for its SHA-256."""

import hashlib
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from rdzv.base.files import rename, scratch_in, sha256_of
from rdzv.base.timeouts import timeouts
from rdzv.formats.manifest import File, lone_name

FOLDER = "unchanged"


class UnchangedFiles:
    def __init__(self, checkpoints: Path) -> None:
        self.folder = checkpoints / FOLDER

    def path(self, file: File) -> Path:
        return self.folder / lone_name(file)

    def has(self, file: File) -> bool:
        """Whole, by its hash. That is worked out again only when the file's size or time has changed."""
        try:
            return sha256_of(self.path(file), remember=True) == file.sha256
        except (FileNotFoundError, NotADirectoryError):
            return False

    def add(self, content: Iterable[bytes | memoryview]) -> File:
        """The commit of a checkpoint that lists the file flushes it to disk."""
        self.folder.mkdir(parents=True, exist_ok=True)
        scratch, sha256 = scratch_in(self.folder), hashlib.sha256()
        try:
            with scratch.open("wb") as opened:
                for block in content:
                    opened.write(block)
                    sha256.update(block)
                file = File(size=opened.tell(), sha256=sha256.hexdigest())
            if not self.has(file):
                rename(scratch, self.path(file))
        finally:
            scratch.unlink(missing_ok=True)
        return file

    def prune(self, needed: Collection[str], released: Collection[str]) -> None:
        """`released` are those of checkpoints that have just gone.

        Any other file that is not needed may belong to a save that is under way, so it is left for a while.
        """
        for path in self.folder.iterdir():
            with suppress(OSError):
                is_abandoned = time.time() - path.stat().st_mtime > timeouts.abandoned_scratch
                if path.name not in needed and (path.name in released or is_abandoned):
                    path.unlink()
