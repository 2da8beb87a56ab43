"""Finding the pictures under a folder, and making sure that each can be read."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rdzv
from train.tasks.images.pictures import SUFFIXES, Unreadable, open_picture, readable_formats

SYSTEM_FILES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "$recycle.bin"}
MOST_NAMED = 10
ANNOUNCED_BYTES = 50e6  # checking less than this is not worth a message


class _SomeUnreadable(Exception):
    """It passes through `rdzv.cached`, which would take an RdzvError for a failed download."""


def entries(folder: Path) -> list[Path]:
    """Its files and folders, without those that a system leaves there."""
    try:
        found = sorted(folder.iterdir())
    except OSError as error:
        raise rdzv.RdzvError(f"Cannot read {folder}: {error.strerror}.") from error
    if in_cloud := [each for each in found if each.suffix == ".icloud" and is_picture(each.with_suffix(""))]:
        raise rdzv.RdzvError(f"{in_cloud[0]} stands for a picture that is only in iCloud. Download its folder first.")
    return [each for each in found if not each.name.startswith(".") and each.name.lower() not in SYSTEM_FILES]


def files_under(folder: Path, _parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """At any depth. Links are followed, unless they lead in a circle."""
    if (real := folder.resolve()) not in _parents:
        for entry in entries(folder):
            yield from files_under(entry, _parents | {real}) if entry.is_dir() else [entry]


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def listing(lines: Sequence[object], most: int = MOST_NAMED) -> str:
    more = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in [*lines[:most], *more])


def say_skipped(files: Sequence[Path]) -> None:
    """One example of each suffix, so that a thousand .txt files do not hide one raw photo."""
    by_suffix: dict[str, list[Path]] = {}
    for file in files:
        by_suffix.setdefault(file.suffix.lower(), []).append(file)
    lines = [f"{first} and {len(more):,} more like it" if more else first for first, *more in by_suffix.values()]
    if lines:
        rdzv.say(f"Skipping files whose suffix is not that of a readable picture:{listing(lines)}")


def checked_hashes(files: Sequence[Path]) -> list[str]:
    """Each file's hash. All are decoded once. Then the hashes come from this machine's cache until one changes."""
    states = [_state(file) for file in files]

    def check_all() -> bytes:
        if sum(size for _, size, *_ in states) > ANNOUNCED_BYTES:
            rdzv.say(f"Checking {len(files):,} pictures. Later starts skip this.")
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            results = list(pool.map(_check, files))
        if problems := [each for each in results if isinstance(each, Unreadable)]:
            raise _SomeUnreadable(f"{len(problems):,} of {len(files):,} pictures cannot be read:{listing(problems)}")
        return json.dumps(results).encode()

    # Whether a file can be read also depends on the decoders that are installed.
    key = hashlib.sha256(json.dumps([states, readable_formats()]).encode()).hexdigest()[:16]
    try:
        hashes: list[str] = json.loads(rdzv.cached(f"picture-hashes/{key}.json", check_all).read_bytes())
    except _SomeUnreadable as error:
        raise rdzv.RdzvError(f"{error}\nReplace or remove each file that is damaged.") from None
    return hashes


def _state(file: Path) -> tuple[str, int, int, int]:
    try:
        stat = file.stat()
    except OSError:  # `_check` says why
        return str(file), 0, 0, 0
    return os.path.abspath(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _check(file: Path) -> str | Unreadable:
    try:
        open_picture(file, least_edge=1)
    except Unreadable as error:
        return error
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()[:16]
