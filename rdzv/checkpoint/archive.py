"""A worker's checkpoints: find the newest, write behind the training, and copy to the coordinator."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from rdzv.access import patiently
from rdzv.checkpoint.manifest import Damaged, Manifest, Part, Position, describe_files
from rdzv.checkpoint.shelf import Shelf, best_of, verify
from rdzv.checkpoint.snapshot import Snapshot
from rdzv.console import say
from rdzv.errors import RdzvError, Unreachable
from rdzv.hub.client import Hub
from rdzv.identity import Identity, compare, listing
from rdzv.layout import RunFolder

RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Found:
    manifest: Manifest
    on_hub: bool


class Archive:
    def __init__(
        self,
        folder: RunFolder,
        hub: Hub | None,
        identity: Identity,
        keep: int,
        send_metrics: Callable[[float], bool] = lambda _: True,
    ) -> None:
        """`send_metrics` puts the curves so far on disk, and says if they reach the hub within so many seconds."""
        self._folder = folder
        self._part: Part | None = None  # of the state that is saved; None: all of it
        self._shelf = Shelf(folder.checkpoints, say)
        self._hub = hub
        self._identity = identity
        self._keep = keep
        self._send_metrics = send_metrics
        self._writer: threading.Thread | None = None
        self._changed = threading.Condition()
        self._undelivered = self._is_stuck = False
        self._news = 0
        self._closed = False
        self.hurry = False  # once training is over, an upload may fill the link
        self.trouble: str | None = None  # why the coordinator does not have the newest yet
        self.write_error: str | None = None
        if hub:
            threading.Thread(target=self._keep_delivering, args=[hub], name="rdzv-upload", daemon=True).start()

    def find(self) -> Found | None:
        """The newest whole checkpoint, here or on the coordinator. Refuses one of a run with other settings."""
        found = []
        if hub := self._hub:
            manifest = patiently(lambda: hub.newest(self._folder.name))
            found += [Found(manifest, on_hub=True)] if manifest else []
        if manifest := self._shelf.newest_whole():
            found.insert(0, Found(manifest, on_hub=False))
        for each in found:
            self._require_same_run(each)
        self._announce()  # the coordinator may have missed the last one
        return max(found, key=lambda each: each.manifest.position.order, default=None)

    def load(self, found: Found) -> Snapshot:
        """Raises `Damaged` if the checkpoint is no longer there, or no longer whole."""
        manifest = found.manifest
        if found.on_hub:
            assert self._hub is not None
            hub = self._hub
            try:
                with self._shelf.scratch() as scratch:
                    patiently(lambda: hub.download(self._folder.name, manifest, scratch))
                    verify(scratch, manifest)
                    self._shelf.commit(scratch, manifest, self._keep)
            except OSError as error:
                raise RdzvError(f"Cannot store the checkpoint in {self._shelf.folder}: {error}") from error
        try:
            snapshot = Snapshot.read(self._shelf.folder / manifest.name)
        except OSError as error:
            raise Damaged(str(error)) from error
        self.warn_of_changed_code(manifest)
        return snapshot

    def warn_of_changed_code(self, manifest: Manifest) -> None:
        if changed := self._identity.changed_code(manifest.identity):
            say(f"Warning: the code has changed since that checkpoint: {', '.join(changed)}.")

    @property
    def is_sending(self) -> bool:
        """Whether the last save is on its way, as opposed to delivered, or stuck."""
        return self.is_writing or (self._undelivered and not self._is_stuck)

    @property
    def is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def save(self, snapshot: Snapshot, position: Position) -> None:
        """Returns once the state is copied to host memory."""
        self.finish_writing()  # one copy at a time bounds the memory
        self._writer = threading.Thread(target=self._write, args=[snapshot.copied_to_host(), position])
        self._writer.start()

    def finish_writing(self) -> None:
        if self._writer:
            self._writer.join()

    def wait_until_delivered(self, seconds: float) -> bool:
        self.finish_writing()
        with self._changed:
            return self._changed.wait_for(lambda: not self._undelivered, seconds)

    def close(self) -> None:
        self.finish_writing()
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def place_of(self, on_hub: bool) -> str:
        return "on the coordinator" if on_hub else f"in {self._shelf.folder}"

    def _require_same_run(self, found: Found) -> None:
        if differences := compare(self._identity.fixed, found.manifest.identity.fixed):
            raise RdzvError(
                f"Run {self._folder.name} was started with other settings "
                f"(its checkpoint is {self.place_of(found.on_hub)}):{listing(differences)}"
                "Nothing was changed. Go back to those settings, or give this run another name."
            )

    def _target(self) -> tuple[Shelf, int]:
        """Where a save goes, and how many to keep there."""
        return self._shelf, self._keep

    def _after_writing(self, manifest: Manifest) -> None:
        """On the writing thread."""

    def _shelves(self) -> list[Shelf]:
        """Those that the coordinator should have the newest of."""
        return [self._shelf]

    def _write(self, snapshot: Snapshot, position: Position) -> None:
        self._send_metrics(0)
        shelf, keep = self._target()
        try:
            with shelf.scratch() as scratch:
                snapshot.write(scratch)
                files = describe_files(scratch)
                manifest = Manifest(position=position, identity=self._identity, files=files, part=self._part)
                shelf.commit(scratch, manifest, keep)
            self._after_writing(manifest)
        except (OSError, Damaged) as error:
            self.write_error = f"Could not save step {position.step} in {shelf.folder}: {error}"
            say(f"{self.write_error}. The earlier checkpoints are kept. Is the disk full?")
        else:
            self.write_error = None
            self._announce()

    def _announce(self) -> None:
        with self._changed:
            self._news += 1
            self._undelivered = self._hub is not None
            self._changed.notify_all()

    def _keep_delivering(self, hub: Hub) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._undelivered or self._closed)
                if self._closed:
                    return
                news = self._news
            self._is_stuck = not self._deliver(hub)
            if self._is_stuck:
                time.sleep(RETRY_SECONDS)
                continue
            with self._changed:
                self._undelivered = self._news != news
                self._changed.notify_all()

    def _deliver(self, hub: Hub) -> bool:
        """Every node offers its newest and best. The hub takes each from one of them, so none is special."""
        self.trouble = None
        offers = [(shelf, manifest) for shelf in self._shelves() for manifest in _newest_and_best(shelf)]
        # A checkpoint that arrived before its metrics would leave a gap in the curve, if the nodes then died.
        return self._send_metrics(2) and all(self._upload(hub, *offer) for offer in offers)

    def _upload(self, hub: Hub, shelf: Shelf, manifest: Manifest) -> bool:
        """False if it is worth another try."""
        try:
            with suppress(FileNotFoundError):  # pruned meanwhile, so a newer one has been announced
                folder = shelf.folder / manifest.name
                return hub.upload(self._folder.name, manifest, folder, self._keep, lambda: self.hurry)
        except Unreachable as error:
            self.trouble = str(error)
            return False
        except (RdzvError, OSError) as error:
            say(f"Warning: the newest checkpoint is only in {shelf.folder}, not on the coordinator. {error}")
        return True


def _newest_and_best(shelf: Shelf) -> list[Manifest]:
    manifests = shelf.manifests()
    return manifests[:1] + [best for best in [best_of(manifests)] if best and best is not manifests[0]]
