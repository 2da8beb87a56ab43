"""This machine's cache. Downloads, Debian packages and the coordinator's files all enter it here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.base.files import flush_to_disk, rename
from rdzv.base.paths import home
from rdzv.base.timeouts import timeouts


def cache_path(name: str) -> Path:
    return home() / "cache" / name


def cache_entry(
    name: str, fill: Callable[[Path], None], *, is_valid: Callable[[Path], bool] = Path.exists, label: str = ""
) -> Path:
    """The file or folder `name` in the cache. If it is not valid, one process fills it while the others wait.

    `fill` makes it at the path that it is given, where it finds whatever an interrupted call left. The entry appears
    only once `fill` has returned. `label` stands for `name` in messages.
    """
    target, label = cache_path(name), label or name
    try:
        with _locked(target, label):
            if not is_valid(target):
                unfinished = target.with_name(f"{target.name}.partial")
                fill(unfinished)
                flush_to_disk(unfinished)
                rename(unfinished, target)
    except OSError as error:
        raise RdzvError(
            f"Cannot keep {label} in {target.parent}: {error.strerror or error}. "
            "Make room, or set RDZV_HOME to a writable folder."
        ) from error
    return target


@contextmanager
def _locked(target: Path, label: str) -> Iterator[None]:
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        lock.acquire(timeout=timeouts.cache_lock_notice)
    except Timeout:
        say(f"Waiting for another process to fetch {label}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
