"""Receiving a run's checkpoints: from one node at a time, and resumably."""

import errno
import shutil
import threading
import time
from collections.abc import Callable
from math import ceil
from pathlib import Path

from rdzv.base.errors import RdzvError
from rdzv.base.identity import compare, digest, listing
from rdzv.base.timeouts import timeouts
from rdzv.formats.checkpoint_dir import CheckpointDir, best_of, verify
from rdzv.formats.hub_messages import Answer
from rdzv.formats.manifest import Damaged, File, Manifest


class UploadSlot:
    def __init__(self, checkpoints: CheckpointDir, on_arrival: Callable[[Manifest], None]) -> None:
        self._on_arrival = on_arrival
        self._checkpoints = checkpoints
        self._lock = threading.Lock()
        self._claim: tuple[str, Manifest] | None = None
        self._wanted: dict[str, File] = {}  # of the claim
        self._last_heard = 0.0

    def consider(self, manifest: Manifest, sender: str, keep: int) -> Answer:
        """Say what is still missing of a checkpoint, and commit it once nothing is."""
        with self._lock:
            if not self.wants(manifest):
                return Answer(state="done")
            if self._claim and self._claim[0] != sender and time.monotonic() - self._last_heard < timeouts.upload_claim:
                return Answer(state="busy")
            if not self._claim or self._claim[0] != sender:  # offers alone must not keep the others out
                self._last_heard = time.monotonic()
            self._claim = sender, manifest
            folder = self._prepare_folder(manifest)
            self._wanted = self._checkpoints.lacking(manifest)
            for name in (name for name, file in self._wanted.items() if not file.size):
                (folder / name).touch()
            received = {name: _size(folder / name) for name in self._wanted}
            missing = sum(file.size - received[name] for name, file in self._wanted.items())
            if missing > shutil.disk_usage(folder).free:
                self._claim = None
                raise OSError(errno.ENOSPC, f"a checkpoint needs {ceil(missing / 10**6):,} MB free")
            if any(received[name] < file.size for name, file in self._wanted.items()):
                return Answer(state="send", received=received)
            try:
                verify(folder, manifest)
                self._checkpoints.commit(folder, manifest, keep)
            except Damaged:  # after any other error, what has arrived is kept for the next offer
                shutil.rmtree(folder)
                raise
            finally:
                self._claim = None
            shutil.rmtree(folder, ignore_errors=True)
            self._on_arrival(manifest)
            return Answer(state="done")

    def append(self, sender: str, name: str, offset: int, chunk: bytes) -> bool:
        """False if the sender is out of turn or out of step, and must offer again."""
        with self._lock:
            if self._claim is None or self._claim[0] != sender or name not in self._wanted:
                return False
            path = self._folder_for(self._claim[1]) / name
            if offset != _size(path):
                return False
            if offset + len(chunk) > self._wanted[name].size:
                raise Damaged(f"{name} is longer than its manifest says")
            with path.open("ab") as file:
                file.write(chunk)
            self._last_heard = time.monotonic()
            return True

    def wants(self, manifest: Manifest) -> bool:
        have = self._checkpoints.manifests()
        if not have:
            return True
        if differences := compare(manifest.identity.fixed, have[0].identity.fixed):
            raise RdzvError(f"it has a run of this name with other settings:{listing(differences)}")
        if any(each.name == manifest.name for each in have):
            return False
        return manifest.position.order > have[0].position.order or best_of([*have, manifest]) is manifest

    def _prepare_folder(self, manifest: Manifest) -> Path:
        """It takes over what has arrived of its unchanged tensors for an earlier checkpoint."""
        folder = self._folder_for(manifest)
        folder.mkdir(parents=True, exist_ok=True)
        for other in set(self._checkpoints.folder.glob(".incoming-*")) - {folder}:
            for name in manifest.lone_files.keys() & {path.name for path in other.iterdir()}:
                (other / name).replace(folder / name)
            shutil.rmtree(other)
        return folder

    def _folder_for(self, manifest: Manifest) -> Path:
        # Named for the content, so that any node with the same bytes can finish what another began.
        hashes = sorted(file.sha256 for file in (manifest.files or manifest.unchanged).values())
        return self._checkpoints.folder / f".incoming-{digest(hashes)}"


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
