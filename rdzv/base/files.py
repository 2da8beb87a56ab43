"""Writing files so that a crash, a power cut or a virus scanner cannot leave half of one."""

import hashlib
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from rdzv.base.console import say
from rdzv.base.timeouts import timeouts

REMEMBERED_FROM_BYTES = 256 << 20

_hashes: dict[tuple[str | int, ...], str] = {}


def sha256_of(path: Path, remember: bool = False) -> str:
    """A large file is read again only if it has changed: each regroup asks for a checkpoint of many gigabytes.

    With `remember`, that holds for a small file too.
    """
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        key = path.name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        found = _hashes.get(key) or hashlib.file_digest(file, "sha256").hexdigest()
    if remember or status.st_size >= REMEMBERED_FROM_BYTES:
        _hashes[key] = found
    return found


def flush_to_disk(path: Path) -> None:
    if path.is_dir() and sys.platform == "win32":
        return  # Windows cannot open a directory
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """Replace `target` in one step. On Windows, scanners hold new files for a moment, so try for a while."""
    for delay in timeouts.rename_retries if sys.platform == "win32" else ():
        try:
            source.replace(target)
        except PermissionError:
            time.sleep(delay)
        else:
            return
    source.replace(target)


def scratch_in(folder: Path) -> Path:
    return folder / f".partial-{secrets.token_hex(4)}"


def write_private(target: Path, text: str) -> None:
    """For a secret: no other user can read it, even for a moment."""
    if not target.parent.exists():
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # Windows heeds this mode, and not a file's
        if sys.platform == "win32":
            _grant_user_access(target.parent)
    with replacing(target) as scratch:
        scratch.touch(mode=0o600)
        scratch.write_bytes(text.encode())


def _grant_user_access(folder: Path) -> None:
    """Windows opens a private folder to its owner. In an administrator's session, as over SSH, that is not the user.

    The owner is then the group of administrators, to which the same user's ordinary terminal does not belong.
    """
    icacls = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "icacls.exe")
    command = [str(icacls), str(folder), "/grant", f"{psutil.Process().username()}:(OI)(CI)F"]
    if subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode != 0:
        say(f"Warning: icacls failed on {folder}. If this terminal is an administrator's, only such a one can read it.")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Give a scratch path, which becomes `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_in(target.parent)
    try:
        yield scratch
        flush_to_disk(scratch)
        rename(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)
