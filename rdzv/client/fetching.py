"""Getting what only the coordinator has into this machine's cache: once, by content, and resumably."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

from rdzv.base.cache import cache_entry
from rdzv.base.console import Waiting, count
from rdzv.base.errors import RdzvError
from rdzv.base.files import sha256_of
from rdzv.base.identity import digest
from rdzv.base.paths import is_portable
from rdzv.client.access import patiently
from rdzv.client.etcd import Etcd
from rdzv.client.hub import Hub
from rdzv.client.launch import Launch
from rdzv.client.pairing.discovery import discover, given_access
from rdzv.formats.manifest import Damaged, File

TRIES = 3

Result = TypeVar("Result")


def fetch_shared(name: str) -> Path:
    """This machine's copy of a file or folder that `rdzv share` has offered on the coordinator."""
    if not (hub := find_hub()):
        raise RdzvError(f"shared:{name} needs the hub of `make etcd`, which this etcd lacks. Copy the data to each PC.")

    def fetch() -> Path:
        return _into_cache(name, hub.shared(name), hub.download_shared) / name

    return retry_if_damaged(fetch)


def find_hub(endpoint: str | None = None) -> Hub | None:
    """By default that of torchrun's coordinator or, without torchrun, of the one that this machine used last."""
    launch = None if endpoint else Launch.inherited()
    etcd = Etcd(launch.access if launch else discover(given_access(endpoint), may_ask=True))
    return patiently(partial(Hub.beside, etcd)) if launch else Hub.beside(etcd)


def retry_if_damaged(fetch: Callable[[], Result]) -> Result:
    """A file may change on the coordinator while it is on its way, or the hub may restart."""
    for _ in range(TRIES):
        try:
            return patiently(fetch)
        except Damaged as error:
            damage = error
    raise RdzvError(f"Cannot fetch from the coordinator: {damage}. Is it still being written?")


def _into_cache(label: str, files: Mapping[str, File], download: Callable[[File, Path], None]) -> Path:
    """A folder with `files`. `download` goes on from whatever an earlier call left in its target."""
    if unportable := [name for name in files if not is_portable(name)]:
        raise RdzvError(
            f"The coordinator offers a file called {unportable[0]!r}, which cannot be kept here. Rename it."
        )
    megabytes = sum(file.size for file in files.values()) / 1e6
    waiting = Waiting(quiet_seconds=0, remind_seconds=30)

    def fill(unfinished: Path) -> None:
        for name, file in files.items():
            waiting.because(f"Fetching {label} from the coordinator: {count(len(files), 'file')}, {megabytes:,.1f} MB.")
            download_verified(file, unfinished, name, download)

    content = digest({name: file.sha256 for name, file in files.items()}, 16)
    return cache_entry(f"shared/{content}", fill, label=label)


def download_verified(file: File, folder: Path, name: str, download: Callable[[File, Path], None]) -> None:
    target = folder / name
    target.parent.mkdir(parents=True, exist_ok=True)
    download(file, target)
    if sha256_of(target) != file.sha256:
        target.unlink()
        raise Damaged(f"{name} does not match its hash")
