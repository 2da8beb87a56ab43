"""A worker's checkpoints: find the newest, write behind the training, and copy to the coordinator."""

import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial

from rdzv.base.console import say, warn
from rdzv.base.errors import DISK_FIX, DiskError, RdzvError, Unreachable
from rdzv.base.identity import Identity, compare, listing
from rdzv.base.paths import RunFolder
from rdzv.base.threads import start_thread
from rdzv.client.access import patiently
from rdzv.client.hub import Hub
from rdzv.formats.checkpoint_dir import CheckpointDir, best_of, verify
from rdzv.formats.hub_messages import CHUNK_BYTES
from rdzv.formats.manifest import Damaged, File, FileName, Manifest, Part, Position, describe_files, describe_pieces
from rdzv.formats.snapshot import Snapshot
from rdzv.worker.checkpoints.retrying import Retrying
from rdzv.worker.checkpoints.upload import Upload, Uploader

MOST_REFUSALS = 3  # in a row; the first may be for the half of an upload that a power cut spoiled


@dataclass(frozen=True)
class Found:
    manifest: Manifest
    on_hub: bool


@dataclass
class _Save:
    """A copy of the state in host memory. It is kept until this disk or the coordinator has it."""

    snapshot: Snapshot
    position: Position
    identity: Identity
    part: Part | None
    trouble: str | None = None  # why it is not on this disk

    def manifest(self, files: dict[FileName, File]) -> Manifest:
        return Manifest(position=self.position, identity=self.identity, files=files, part=self.part)

    @cached_property
    def upload(self) -> Upload:
        files = self.snapshot.as_files()
        return Upload.from_memory(self.manifest({name: describe_pieces(each) for name, each in files.items()}), files)


class CheckpointManager:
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
        self._shelf = CheckpointDir(folder.checkpoints, say)
        self._hub = hub
        self._identity = identity
        self._keep = keep
        self._send_metrics = send_metrics
        self._writer: threading.Thread | None = None
        self._lock = threading.Lock()
        self._unwritten: _Save | None = None  # the newest save, if the disk refused it
        self._is_disk_failing = False
        self._refusals: list[str] = []
        self._write_failure: str | None = None
        self.hurry = False  # once training is over, an upload may fill the link
        self.trouble: str | None = None  # why the newest is not delivered yet
        self._uploader = Uploader(hub, folder.name, keep, self._after_chunk) if hub else None
        self._delivery = Retrying(self._try_to_deliver, self._uploader.close if self._uploader else lambda: None)

    def find(self) -> Found | None:
        """The newest whole checkpoint, here or on the coordinator. Refuses one of a run with other settings."""
        found = []
        if hub := self._hub:
            manifest = patiently(lambda: hub.newest(self._folder.name))
            found += [Found(manifest, on_hub=True)] if manifest else []
        try:
            if manifest := self._shelf.newest_whole():
                found.insert(0, Found(manifest, on_hub=False))
        except DiskError as error:
            if not found:
                raise
            warn(f"{error} Going on with the coordinator's.")
        for each in found:
            self._require_same_run(each)
        self._delivery.request()  # the coordinator may have missed the last one
        return max(found, key=lambda each: each.manifest.position.order, default=None)

    def load(self, found: Found) -> Snapshot:
        """Raises `Damaged` if the checkpoint is no longer there, or no longer whole."""
        manifest = found.manifest
        try:
            if found.on_hub:
                self._download(manifest)
            snapshot = Snapshot.read(self._shelf.folder / manifest.name)
        except OSError as error:
            if not found.on_hub:
                raise Damaged(str(error)) from error
            warn(f"Cannot keep the checkpoint in {self._shelf.folder}: {error.strerror or error}. {DISK_FIX}")
            snapshot = Snapshot.from_files({name: self._read_from_hub(manifest, name) for name in manifest.files})
        self.warn_of_changed_code(manifest)
        return snapshot

    def warn_of_changed_code(self, manifest: Manifest) -> None:
        if changed := self._identity.changed_code(manifest.identity):
            say(f"Warning: the code has changed since that checkpoint: {', '.join(changed)}.")

    @property
    def is_sending(self) -> bool:
        """Whether the last save is on its way, as opposed to delivered, or stuck."""
        return self.is_writing or (self._hub is not None and self._delivery.is_under_way)

    @property
    def is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    @property
    def is_only_in_memory(self) -> bool:
        """Whether the last save would be lost with this process."""
        return self._unwritten is not None

    @property
    def is_stored(self) -> bool:
        """Whether the last save is on a disk, here or on the coordinator."""
        return not (self._unwritten or self._write_failure)

    @property
    def failure(self) -> str | None:
        """Why the last save will not be delivered, however long we wait."""
        refusals = self._refusals[MOST_REFUSALS - 1 :]
        return self._write_failure or (refusals[-1] if refusals else None)

    def save(self, snapshot: Snapshot, position: Position) -> None:
        """Returns once the state is copied to host memory."""
        self.finish_writing()  # one copy at a time bounds the memory
        with self._lock:
            if self._unwritten:
                self._write_failure = self._unwritten.trouble  # it stands if the copy fails
                self._unwritten = None
        save = _Save(snapshot.copied_to_host(), position, self._identity, self._part)
        self._writer = start_thread(partial(self._write_behind, save), "rdzv-save", daemon=False)

    def finish_writing(self) -> None:
        if self._writer:
            self._writer.join()

    def wait_until_delivered(self, seconds: float) -> bool:
        """To the coordinator or, without one, to this disk. Also true after a `failure`."""
        self.finish_writing()
        return self._delivery.wait(seconds)

    def close(self) -> None:
        self.finish_writing()
        self._delivery.close()

    def place_of(self, on_hub: bool) -> str:
        return "on the coordinator" if on_hub else f"in {self._shelf.folder}"

    def _require_same_run(self, found: Found) -> None:
        if differences := compare(self._identity.fixed, found.manifest.identity.fixed):
            raise RdzvError(
                f"Run {self._folder.name} was started with other settings "
                f"(its checkpoint is {self.place_of(found.on_hub)}):{listing(differences)}"
                "Nothing was changed. Go back to those settings, or give this run another name."
            )

    def _download(self, manifest: Manifest) -> None:
        assert self._hub
        with self._shelf.scratch() as scratch:
            patiently(partial(self._hub.download, self._folder.name, manifest, scratch))
            verify(scratch, manifest)
            self._shelf.commit(scratch, manifest, self._keep)

    def _read_from_hub(self, manifest: Manifest, name: FileName) -> bytes:
        assert self._hub
        read = partial(self._hub.read, self._folder.name, manifest, name)
        offsets = range(0, manifest.files[name].size, CHUNK_BYTES)
        content = b"".join(patiently(partial(read, offset, CHUNK_BYTES)) for offset in offsets)
        if describe_pieces([memoryview(content)]) != manifest.files[name]:
            raise Damaged(f"{name} was altered")
        return content

    def _target(self) -> tuple[CheckpointDir, int]:
        """Where a save goes, and how many to keep there."""
        return self._shelf, self._keep

    def _after_writing(self, manifest: Manifest) -> None:
        """Behind the training."""

    def _shelves(self) -> list[CheckpointDir]:
        """Those that the coordinator should have the newest of."""
        return [self._shelf]

    def _write_behind(self, save: _Save) -> None:
        self._write_failure = None
        self._send_metrics(0)
        if not self._write(save):
            with self._lock:
                self._unwritten = save
            if not self._is_disk_failing:
                self._is_disk_failing = True
                way = "goes from memory to the coordinator" if self._hub else "stays in memory"
                say(f"{save.trouble} Until then, the newest checkpoint {way}.")
        self._delivery.request()

    def _write(self, save: _Save) -> bool:
        """False if it is worth another try."""
        shelf, keep = self._target()
        problem = f"Could not save step {save.position.step} in {shelf.folder}"
        try:
            with shelf.scratch() as scratch:
                save.snapshot.write(scratch)
                manifest = save.manifest(describe_files(scratch))
                shelf.commit(scratch, manifest, keep)
            self._after_writing(manifest)
        except (OSError, DiskError) as error:
            save.trouble = f"{problem}: {getattr(error, 'strerror', None) or error}. {DISK_FIX}"
            return False
        except Exception as error:  # else it would end this thread, and the run would take the save for done
            self._write_failure = f"{problem}: {error!r}."
            say(f"{self._write_failure} The earlier checkpoints are kept.")
        else:
            if self._is_disk_failing:
                self._is_disk_failing = False
                say(f"Saving in {shelf.folder} works again.")
        return True

    def _write_again(self, save: _Save) -> None:
        # Without room, each try would fill the disk to its last byte.
        has_room = shutil.disk_usage(self._folder.root).free > sum(t.nbytes for t in save.snapshot.tensors.values())
        if has_room and self._write(save):
            self._release(save)

    def _release(self, save: _Save) -> None:
        with self._lock:
            if self._unwritten is save:
                self._unwritten = None

    def _try_to_deliver(self) -> bool:
        """False if it is worth another try."""
        if save := self._unwritten:
            with suppress(OSError):
                self._write_again(save)
        if not self._uploader:
            self.trouble = save.trouble if save and self._unwritten else None
            return not self.trouble
        try:
            is_delivered = self._upload(self._uploader)
        except Unreachable as error:
            self.trouble, is_delivered = str(error), False
            if isinstance(error, DiskError):
                warn(f"{error} The checkpoints wait here until then.")
        except OSError as error:
            self.trouble, is_delivered = f"Cannot read a checkpoint in {self._folder.path}: {error.strerror}.", False
        except Exception as error:
            self._refusals.append(f"The newest checkpoint in {self._folder.path} cannot be delivered. {error}")
            if is_delivered := len(self._refusals) >= MOST_REFUSALS:
                warn(self._refusals[-1])
        else:
            self.trouble = None
        return is_delivered

    def _upload(self, uploader: Uploader) -> bool:
        """Every node offers its newest and best. The hub takes each from one of them, so none is special."""
        with _warning_of_refusal(self._folder):
            uploader.resume()
        save = self._unwritten
        offers = [partial(_send_folder, uploader, shelf, each) for shelf in self._shelves() for each in _wanted(shelf)]
        # A checkpoint that arrived before its metrics would leave a gap in the curve, if the nodes then died.
        if not self._send_metrics(2):
            return False
        if save:
            if not uploader.send(save.upload):
                return False
            self._release(save)
        elif offers and not offers.pop(0)():
            return False
        self._refusals.clear()
        for offer in offers:
            with _warning_of_refusal(self._folder):
                if not offer():
                    return False
        return True

    def _after_chunk(self) -> bool:
        self.trouble = None
        self._delivery.note_progress()
        return self.hurry


def _wanted(shelf: CheckpointDir) -> list[Manifest]:
    """The newest, and the best."""
    manifests = shelf.manifests()
    return manifests[:1] + [best for best in [best_of(manifests)] if best and best is not manifests[0]]


def _send_folder(uploader: Uploader, shelf: CheckpointDir, manifest: Manifest) -> bool:
    folder = shelf.folder / manifest.name
    try:
        upload = Upload.from_folder(manifest, folder)
    except FileNotFoundError:
        if folder.exists():
            raise Damaged(f"{folder} lacks a file.") from None
        return False  # pruned just now, so there is a newer one
    return uploader.send(upload)


@contextmanager
def _warning_of_refusal(folder: RunFolder) -> Iterator[None]:
    """A bad older checkpoint must not hold up the newest, or the end of the run."""
    try:
        yield
    except Unreachable:
        raise
    except (RdzvError, Damaged, OSError, ValueError) as error:
        warn(f"An older checkpoint in {folder.path} cannot go to the coordinator. {error}")
