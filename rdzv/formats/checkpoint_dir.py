"""A run's checkpoints in one folder. Several processes may share it: a checkpoint comes and goes in one rename."""

import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from rdzv.base.errors import DiskError
from rdzv.base.files import flush_to_disk, rename, scratch_in, sha256_of
from rdzv.base.timeouts import timeouts
from rdzv.formats.manifest import MANIFEST, MODEL_FILE, STATE_FILE, Damaged, File, Manifest
from rdzv.formats.unchanged_files import UnchangedFiles

NAME_PATTERN = r"step-\d{8,}(?:-evaluated|-stopped)?"


class CheckpointDir:
    def __init__(self, folder: Path, report: Callable[[str], None]) -> None:
        self.folder = folder
        self.unchanged = UnchangedFiles(folder)
        self._report = report

    def newest_whole(self, check_unchanged: bool = True) -> Manifest | None:
        """Checks hashes. A damaged checkpoint is reported and set aside, and the one before it is tried.

        One damaged file of an unchanged tensor would cost every checkpoint. So only a worker that has failed to do
        without that file, or to write it again, should `check_unchanged`.
        """
        for path in self._paths():
            try:
                return _read_verified(path, check_unchanged)
            except Damaged as damage:
                self._set_aside(path, damage)
        return None

    def manifests(self) -> list[Manifest]:
        """Newest first, without checking the files. Raises `OSError` if the newest cannot be read."""
        found = []
        for path in self._paths():
            try:
                found.append(_read_manifest(path))
            except Damaged:
                continue
            except OSError:
                if not found:
                    raise
        return found

    def lacking(self, manifest: Manifest) -> dict[str, File]:
        """The files that it takes to bring a checkpoint here."""
        lone = {name: file for name, file in manifest.lone_files.items() if not self.unchanged.has(file)}
        return lone | manifest.files

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        path = scratch_in(self.folder)
        path.mkdir(parents=True)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def commit(self, scratch: Path, manifest: Manifest, keep: int) -> None:
        """Make the files in `scratch` a checkpoint. Older ones are removed only after that."""
        (scratch / MANIFEST).write_text(manifest.to_text(), encoding="utf-8")
        for name in [MANIFEST, *manifest.all_files]:
            flush_to_disk(locate(scratch, name))
        if not (manifest.unchanged or self.unchanged.folder.exists()):
            self._publish(scratch, manifest.name)
            self._prune(keep)
            return
        # Without the lock, another process could prune a file just as this checkpoint comes to need it.
        with FileLock(self.folder / ".lock", timeouts.checkpoint_lock):
            self.unchanged.folder.mkdir(exist_ok=True)
            for name in manifest.lone_files:
                if (source := locate(scratch, name)).parent == scratch:
                    rename(source, self.unchanged.folder / name)
                else:
                    source.stat()  # raises if it has been pruned
            flush_to_disk(self.unchanged.folder)
            self._publish(scratch, manifest.name)
            released = {name for each in self._prune(keep) for name in each.lone_files}
            with suppress(OSError):  # while a manifest cannot be read, any file may be needed
                self.unchanged.prune(self._needed_files(), released)

    def remove(self, manifests: list[Manifest]) -> None:
        for manifest in manifests:
            trash = scratch_in(self.folder)  # renamed first, so that nobody sees half a checkpoint
            with suppress(OSError):
                (self.folder / manifest.name).rename(trash)
                shutil.rmtree(trash)

    def _publish(self, scratch: Path, name: str) -> None:
        flush_to_disk(scratch)
        target = self.folder / name
        try:
            if not target.exists():
                rename(scratch, target)
        except OSError:
            if not target.exists():  # if it does, another node that shares this folder stored it first
                raise
        flush_to_disk(self.folder)

    def _needed_files(self) -> set[str]:
        """Those of every checkpoint folder here, also one that was set aside or that the user has renamed."""
        needed: set[str] = set()
        for path in self.folder.iterdir():
            with suppress(Damaged, FileNotFoundError, NotADirectoryError):
                needed |= Manifest.from_text((path / MANIFEST).read_bytes()).lone_files.keys()
        return needed

    def _paths(self) -> list[Path]:
        try:
            paths = [path for path in self.folder.iterdir() if re.fullmatch(NAME_PATTERN, path.name)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:  # `glob` would hide this, and the run would seem to have no checkpoint
            raise DiskError(f"Cannot read {self.folder}: {error.strerror}. Check that disk.") from error
        return sorted(paths, key=lambda path: (int(path.name.split("-")[1]), path.name), reverse=True)

    def _set_aside(self, path: Path, damage: Damaged) -> None:
        if path.exists():  # if not, it was only pruned while we read it
            aside = path.with_name(f"damaged-{path.name}-{time.time_ns()}")
            self._report(f"Checkpoint {path} is damaged: {damage}. Falling back to the one before it.")
            with suppress(OSError):
                rename(path, aside)

    def _prune(self, keep: int) -> list[Manifest]:
        manifests = self.manifests()
        best = best_of(manifests)
        pruned = [manifest for manifest in manifests[keep:] if manifest is not best]
        self.remove(pruned)
        for leftover in self.folder.glob(".partial-*"):
            with suppress(OSError):
                if time.time() - leftover.stat().st_mtime > timeouts.abandoned_scratch:
                    shutil.rmtree(leftover)
        return pruned


def best_of(manifests: list[Manifest]) -> Manifest | None:
    """By the metric that the run has monitored last."""
    monitor = max(manifests, key=lambda each: each.position.order).position.monitor if manifests else None
    records = [each for each in manifests if each.position.is_best and each.position.monitor == monitor]
    return min(records, key=lambda each: each.position.best_loss or 0, default=None)


def locate(folder: Path, name: str) -> Path:
    """A file of the checkpoint in `folder`. An unchanged tensor's is in that folder only until the commit."""
    own = folder / name
    is_own = name in (MODEL_FILE, STATE_FILE, MANIFEST) or own.exists()
    return own if is_own else UnchangedFiles(folder.parent).folder / name


def verify(folder: Path, manifest: Manifest, check_unchanged: bool = True) -> None:
    """Only wrong or missing bytes are damage. A read error may be temporary, so it stays an `OSError`."""
    for name, expected in (manifest.all_files if check_unchanged else manifest.files).items():
        path = locate(folder, name)
        try:
            if (size := path.stat().st_size) != expected.size:
                raise Damaged(f"{name} has {size} bytes of {expected.size}")
            if sha256_of(path, remember=name not in manifest.files) != expected.sha256:
                raise Damaged(f"{name} was altered")
        except FileNotFoundError as error:
            raise Damaged(f"{name} is missing") from error


def _read_verified(folder: Path, check_unchanged: bool) -> Manifest:
    for delay in timeouts.read_retries:
        time.sleep(delay)
        try:
            manifest = _read_manifest(folder)
            verify(folder, manifest, check_unchanged)
        except OSError as error:
            problem = error.strerror or error
        else:
            return manifest
    raise DiskError(
        f"Cannot read the checkpoint {folder}: {problem}. It is left as it is. "
        "Check that disk, or move the folder away to use the checkpoint before it."
    )


def _read_manifest(folder: Path) -> Manifest:
    try:
        manifest = Manifest.from_text((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Damaged("its manifest is missing") from error
    if manifest.name != folder.name:
        raise Damaged(f"its manifest is that of {manifest.name}")
    return manifest
