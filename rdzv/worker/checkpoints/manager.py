"""A worker's checkpoints: find the newest, read it, and write new ones behind the training.

A worker saves its part of the state. A Replica's part is the whole. The parts of a Team's workers are joined into a
whole on the coordinator or, without one, in the folder that they share.
"""

import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from rdzv.base.console import say, warn
from rdzv.base.errors import DISK_FIX, DiskError, RdzvError
from rdzv.base.identity import Identity, listing
from rdzv.base.paths import RunFolder
from rdzv.base.threads import start_thread
from rdzv.client.access import patiently
from rdzv.client.hub import Hub
from rdzv.formats.checkpoint_dir import CheckpointDir, locate, verify
from rdzv.formats.hub_messages import CHUNK_BYTES
from rdzv.formats.manifest import (
    Damaged,
    File,
    Manifest,
    Part,
    Position,
    Unchanged,
    describe_files,
    describe_pieces,
    lone_name,
)
from rdzv.formats.parts import assemble, discard_parts, part_dir, part_dirs
from rdzv.formats.snapshot import Snapshot
from rdzv.worker.checkpoints.retrying import Retrying
from rdzv.worker.checkpoints.unchanged import TensorHistory, already_held, write_missing_files
from rdzv.worker.checkpoints.upload import Backlog, Upload, Uploader

NO_STATE = Snapshot({}, {})


@dataclass(frozen=True)
class Found:
    manifest: Manifest
    on_hub: bool


@dataclass
class _Save:
    """A copy in host memory of what has changed. It is kept until this disk or the coordinator has it."""

    snapshot: Snapshot
    position: Position
    identity: Identity
    part: Part | None
    unchanged: dict[str, Unchanged]
    reloaded: dict[str, str]
    directory: CheckpointDir
    trouble: str | None = None  # why it is not on this disk

    def manifest(self, files: dict[str, File]) -> Manifest:
        return Manifest(
            position=self.position,
            identity=self.identity,
            files=files,
            part=self.part,
            unchanged=self.unchanged,
            reloaded=self.reloaded,
        )

    @cached_property
    def upload(self) -> Upload:
        files = self.snapshot.as_files()
        manifest = self.manifest({name: describe_pieces(each) for name, each in files.items()})
        return Upload.from_memory(manifest, self.directory.folder / manifest.name, files)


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
        self._wholes = CheckpointDir(folder.checkpoints, say)
        self._hub = hub
        self._identity = identity
        self._keep = keep
        self._send_metrics = send_metrics
        self.history = TensorHistory()
        self._writer: threading.Thread | None = None
        self._lock = threading.Lock()
        self._unwritten: _Save | None = None  # the newest save, if the disk refused it
        self._is_disk_failing = False
        self._has_load_failed = False
        self._write_failure: str | None = None
        self.hurry = False  # once training is over, an upload may fill the link
        self._uploader = Uploader(hub, folder, keep, send_metrics, self._after_chunk) if hub else None
        self._delivery = Retrying(self._try_to_deliver, self._uploader.close if self._uploader else lambda: None)

    def find(self, live: Snapshot = NO_STATE) -> Found | None:
        """The newest whole checkpoint, here or on the coordinator. Refuses one of a run with other settings.

        All checkpoints may share a damaged file, so that is first written again, if the `live` state has its tensor.
        """
        on_hub = self._newest_on_hub(check_unchanged=self._has_load_failed)
        try:
            with suppress(OSError):
                for manifest in self._wholes.manifests():
                    write_missing_files(manifest, live, self._wholes.unchanged)
            here = self._newest_here()
        except DiskError as error:
            if not on_hub:
                raise
            warn(f"{error} Going on with the coordinator's.")
            here = None
        found = [self._of_this_run(each) for each in (here, on_hub) if each]
        self._delivery.request()  # the coordinator may have missed the last one
        return max(found, key=lambda each: each.manifest.position.order, default=None)

    def newest_shared(self) -> Manifest | None:
        """The newest whole checkpoint that every worker can `read`."""
        found = self._newest_on_hub(check_unchanged=True) if self._hub else self._newest_here()
        return self._of_this_run(found).manifest if found else None

    def fetch_after(self, position: Position, live: Snapshot, give_up: Callable[[], bool]) -> Manifest | None:
        """Copy the coordinator's newest checkpoint to this disk, if it is later than `position`. One try."""
        assert self._hub
        newest = next(iter(self._hub.manifests(self._folder.name)), None)
        if not newest or newest.position.order <= position.order:
            return None

        def check(*_: object) -> None:
            if give_up():
                raise RdzvError("The download was called off.")

        self._download(self._of_this_run(Found(newest, on_hub=True)).manifest, live, check)
        return newest

    def load(self, found: Found, live: Snapshot) -> Snapshot:
        """What `live` has already is taken from there. Raises `Damaged` if the checkpoint is gone, or not whole."""
        manifest, folder = found.manifest, self._wholes.folder / found.manifest.name
        held = already_held(manifest, live)
        self._has_load_failed = True  # unless it comes to its end

        def read_with(get: Callable[[str], Path | bytes]) -> Snapshot:
            lone = {path: get(lone_name(file)) for path, file in manifest.unchanged.items() if path not in held}
            stored = Snapshot.read({name: get(name) for name in manifest.files}, lone)
            return Snapshot({**stored.tensors, **held}, stored.tree)

        try:
            if found.on_hub:
                self._download(manifest, live)
            snapshot = read_with(partial(locate, folder))
        except OSError as error:
            if not found.on_hub:
                raise Damaged(str(error)) from error
            warn(f"Cannot keep the checkpoint in {self._wholes.folder}: {error.strerror or error}. {DISK_FIX}")
            snapshot = read_with(partial(self._read_into_memory, manifest))
        self._has_load_failed = False
        self.history.adopt(manifest)
        self.warn_of_changed_code(manifest)
        return snapshot

    def read(self, whole: Manifest, name: str, offset: int, size: int) -> bytes:
        """Some bytes of a shared checkpoint. Raises `Damaged` if it is no longer there."""
        return read_bytes(self._folder, self._hub, whole, name, offset, size)

    def warn_of_changed_code(self, manifest: Manifest) -> None:
        if changed := self._identity.changed_code(manifest.identity):
            say(f"Warning: the code has changed since that checkpoint: {', '.join(changed)}.")

    def place_of(self, on_hub: bool) -> str:
        return "on the coordinator" if on_hub else f"in {self._wholes.folder}"

    def set_part(self, part: Part) -> None:
        """From now on, what is given to `save` is this part of the state."""
        self.finish_writing()
        self._part = part

    def save(self, snapshot: Snapshot, position: Position) -> None:
        """Returns once what has changed is copied to host memory, and the rest is on disk."""
        self.finish_writing()  # one copy at a time bounds the memory
        with self._lock:
            if self._unwritten:
                self._write_failure = self._unwritten.trouble  # it stands if the copy fails
                self._unwritten = None
        directory = self._directory_for(self._part)
        unchanged = self.history.store_unchanged(snapshot, position.step, directory.unchanged)
        reloaded = self.history.still_reloaded(snapshot)
        changed = snapshot.copied_to_host(leave_out=unchanged.keys() | reloaded.keys())
        save = _Save(changed, position, self._identity, self._part, unchanged, reloaded, directory)
        self._writer = start_thread(partial(self._write_behind, save), "rdzv-save", daemon=False)

    def discard_parts_up_to(self, whole: Manifest) -> None:
        with suppress(OSError):  # on a read-only disk, they stay until the next time
            discard_parts(self._folder, whole)

    @property
    def is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    @property
    def is_uploading(self) -> bool:
        """Whether the last save is on its way, as opposed to delivered, or stuck."""
        return self.is_writing or (self._hub is not None and self._delivery.is_under_way)

    @property
    def is_only_in_memory(self) -> bool:
        """Whether the last save would be lost with this process."""
        return self._unwritten is not None

    @property
    def is_stored(self) -> bool:
        """Whether the last save is on a disk, here or on the coordinator."""
        return not (self._unwritten or self._write_failure)

    @property
    def trouble(self) -> str | None:
        """Why the last save is not delivered yet."""
        if self._uploader:
            return self._uploader.trouble
        return save.trouble if (save := self._unwritten) else None

    @property
    def failure(self) -> str | None:
        """Why the last save will not be delivered, however long we wait."""
        return self._write_failure or (self._uploader.failure if self._uploader else None)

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

    def _newest_here(self) -> Found | None:
        manifest = self._wholes.newest_whole()
        return Found(manifest, on_hub=False) if manifest else None

    def _newest_on_hub(self, check_unchanged: bool) -> Found | None:
        manifest = patiently(partial(self._hub.newest, self._folder.name, check_unchanged)) if self._hub else None
        return Found(manifest, on_hub=True) if manifest else None

    def _of_this_run(self, found: Found) -> Found:
        if differences := self._identity.differences_from_stored(found.manifest.identity):
            raise RdzvError(
                f"Run {self._folder.name} was started with other settings "
                f"(its checkpoint is {self.place_of(found.on_hub)}):{listing(differences)}"
                "Nothing was changed. Go back to those settings, or give this run another name."
            )
        return found

    def _download(self, manifest: Manifest, live: Snapshot, check: Callable[..., None] = lambda *_: None) -> None:
        """`check` is called after each chunk and each failure, and may raise."""
        assert self._hub
        write_missing_files(manifest, live, self._wholes.unchanged)
        with self._wholes.scratch() as scratch:
            for name in self._wholes.lacking(manifest):
                patiently(partial(self._hub.download, self._folder.name, manifest, scratch / name, check), check)
            verify(scratch, manifest)
            self._wholes.commit(scratch, manifest, self._keep)

    def _read_into_memory(self, manifest: Manifest, name: str) -> bytes:
        file = manifest.all_files[name]
        content = b"".join(self.read(manifest, name, at, CHUNK_BYTES) for at in range(0, file.size, CHUNK_BYTES))
        if describe_pieces([memoryview(content)]).sha256 != file.sha256:
            raise Damaged(f"{name} was altered")
        return content

    def _directory_for(self, part: Part | None) -> CheckpointDir:
        return part_dir(self._folder, part) if part else self._wholes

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
        directory = save.directory
        problem = f"Could not save step {save.position.step} in {directory.folder}"
        try:
            with directory.scratch() as scratch:
                save.snapshot.write(scratch)
                manifest = save.manifest(describe_files(scratch))
                directory.commit(scratch, manifest, keep=1 if save.part else self._keep)
            if save.part and not self._hub:
                assemble(self._folder, manifest, self._keep)
            elif not save.part and self._folder.parts.exists():  # from when the run had another `parallel` mode
                self.discard_parts_up_to(manifest)
        except (OSError, DiskError) as error:
            save.trouble = f"{problem}: {getattr(error, 'strerror', None) or error}. {DISK_FIX}"
            return False
        except Exception as error:  # else it would end this thread, and the run would take the save for done
            self._write_failure = f"{problem}: {error!r}."
            say(f"{self._write_failure} The earlier checkpoints are kept.")
        else:
            if self._is_disk_failing:
                self._is_disk_failing = False
                say(f"Saving in {directory.folder} works again.")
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
        return self._uploader.deliver(self._backlog) if self._uploader else self._unwritten is None

    def _backlog(self) -> Backlog:
        # The parts that an earlier process left here may complete a whole on the hub.
        everything = [self._directory_for(self._part), self._wholes, *part_dirs(self._folder)]
        directories = list({each.folder: each for each in everything}.values())
        if save := self._unwritten:
            return Backlog(directories, from_memory=save.upload, on_arrival=partial(self._release, save))
        return Backlog(directories)

    def _after_chunk(self) -> bool:
        self._delivery.note_progress()
        return self.hurry


def read_bytes(folder: RunFolder, hub: Hub | None, whole: Manifest, name: str, offset: int, size: int) -> bytes:
    """From a checkpoint on the hub or, without one, on this disk."""
    if hub:
        return patiently(partial(hub.read, folder.name, whole, name, offset, size))
    try:
        with locate(folder.checkpoints / whole.name, name).open("rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise Damaged(f"{name} cannot be read ({error.strerror})") from error
