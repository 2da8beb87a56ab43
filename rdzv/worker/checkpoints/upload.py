"""Copying checkpoints to the coordinator, from a folder or from memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rdzv.base.console import warn
from rdzv.base.errors import DiskError, RdzvError, Unreachable
from rdzv.base.paths import RunFolder
from rdzv.base.timeouts import timeouts
from rdzv.client.hub import Hub
from rdzv.formats.checkpoint_dir import CheckpointDir, best_of, locate
from rdzv.formats.manifest import Damaged, Manifest
from rdzv.formats.tensor_file import Pieces, Read, read_file, read_path, read_pieces

MOST_REFUSALS = 3  # in a row; the first may be for the half of an upload that a power cut spoiled


class Upload:
    """One checkpoint, whose own files stay readable until `close`, whatever is pruned meanwhile.

    On Linux and macOS an open file outlives its name. On Windows its folder cannot be pruned until it is closed.
    The files of unchanged tensors are too many to keep open. If one is pruned, a newer checkpoint is sent instead.
    """

    def __init__(self, manifest: Manifest, folder: Path, files: Mapping[str, Read], close: Callable[[], None]) -> None:
        self.manifest = manifest
        self.close = close
        self.has_begun = False
        self._folder = folder
        self._files: dict[str, Read] = {
            **{name: partial(read_path, locate(folder, name)) for name in manifest.lone_files},
            **files,
        }

    @staticmethod
    def from_folder(manifest: Manifest, folder: Path) -> "Upload":
        with ExitStack() as opened:
            files = {name: opened.enter_context((folder / name).open("rb")) for name in manifest.files}
            reads = {name: partial(read_file, file) for name, file in files.items()}
            return Upload(manifest, folder, reads, opened.pop_all().close)

    @staticmethod
    def from_memory(manifest: Manifest, folder: Path, files: Mapping[str, Pieces]) -> "Upload":
        """`folder` is where the checkpoint could not be written."""
        reads = {name: partial(read_pieces, pieces) for name, pieces in files.items()}
        return Upload(manifest, folder, reads, lambda: None)

    @property
    def is_pruned(self) -> bool:
        return not self._folder.exists()

    def read(self, name: str, offset: int, size: int) -> bytes:
        self.has_begun = True
        return self._files[name](offset, size)


class Backlog(NamedTuple):
    """What the hub may lack. The newest checkpoint is `from_memory`, or else that of the first directory."""

    directories: Sequence[CheckpointDir]
    from_memory: Upload | None = None
    on_arrival: Callable[[], None] = lambda: None  # of the one from memory


class Uploader:
    """Every node offers its newest and its best checkpoint. The hub takes each from one of them, so none is special.

    An upload that has begun is finished first. If each new save took its place, a slow link would deliver none.
    """

    def __init__(
        self,
        hub: Hub,
        folder: RunFolder,
        keep: int,
        send_metrics: Callable[[float], bool],
        after_chunk: Callable[[], bool],
    ) -> None:
        """`after_chunk` says whether the upload may fill the link."""
        self._hub = hub
        self._folder = folder
        self._keep = keep
        self._send_metrics = send_metrics
        self._after_chunk = after_chunk
        self._interrupted: Upload | None = None
        self._refusals: list[str] = []
        self.trouble: str | None = None  # why the newest is not delivered yet

    @property
    def failure(self) -> str | None:
        """Why the newest will never be delivered."""
        refusals = self._refusals[MOST_REFUSALS - 1 :]
        return refusals[-1] if refusals else None

    def deliver(self, backlog: Callable[[], Backlog]) -> bool:
        """False if it is worth another try."""
        try:
            with self._warning_of_refusal():
                self._resume()
            is_done = self._send_all(backlog())  # only now, as that upload may have taken a while
        except Unreachable as error:
            self.trouble = str(error)
            if isinstance(error, DiskError):
                warn(f"{error} The checkpoints wait here until then.")
            return False
        except OSError as error:
            self.trouble = f"Cannot read a checkpoint in {self._folder.path}: {error.strerror}."
            return False
        except Exception as error:  # else it would end the thread, and nothing would be delivered again
            self._refusals.append(f"The newest checkpoint in {self._folder.path} cannot be delivered. {error}")
            if self.failure:
                warn(self.failure)
            return self.failure is not None
        self.trouble = None
        return is_done

    def close(self) -> None:
        if self._interrupted:
            self._interrupted.close()

    def _send_all(self, backlog: Backlog) -> bool:
        stored = [(each.folder, manifest) for each in backlog.directories for manifest in _newest_and_best(each)]
        # A checkpoint that arrived before its metrics would leave a gap in the curve, if the nodes then died.
        if not self._send_metrics(timeouts.metrics_before_checkpoint):
            return False
        if backlog.from_memory:
            if not self._send(backlog.from_memory):
                return False
            backlog.on_arrival()
        elif stored and not self._send_stored(*stored.pop(0)):
            return False
        self._refusals.clear()
        for directory, manifest in stored:
            with self._warning_of_refusal():
                if not self._send_stored(directory, manifest):
                    return False
        return True

    def _resume(self) -> None:
        if upload := self._interrupted:
            self._interrupted = None
            self._send(upload)

    def _send_stored(self, directory: Path, manifest: Manifest) -> bool:
        folder = directory / manifest.name
        try:
            upload = Upload.from_folder(manifest, folder)
        except FileNotFoundError:
            if folder.exists():
                raise Damaged(f"{folder} lacks a file.") from None
            return False  # pruned just now, so there is a newer one
        return self._send(upload)

    def _send(self, upload: Upload) -> bool:
        """False if another node is sending, so that we should ask again."""
        try:
            run = self._folder.name
            return self._hub.upload(run, upload.manifest, upload.read, keep=self._keep, hurry=self._note_chunk)
        except Unreachable:
            self._interrupted = upload if upload.has_begun else None
            raise
        except FileNotFoundError as error:
            if not upload.is_pruned:
                raise Damaged(f"{error.filename} is missing.") from error
            return False
        finally:
            if upload is not self._interrupted:
                upload.close()

    def _note_chunk(self) -> bool:
        self.trouble = None
        return self._after_chunk()

    @contextmanager
    def _warning_of_refusal(self) -> Iterator[None]:
        """A bad older checkpoint must not hold up the newest, or the end of the run."""
        try:
            yield
        except Unreachable:
            raise
        except (RdzvError, Damaged, OSError, ValueError) as error:
            warn(f"An older checkpoint in {self._folder.path} cannot go to the coordinator. {error}")


def _newest_and_best(directory: CheckpointDir) -> list[Manifest]:
    manifests = directory.manifests()
    best = best_of(manifests)
    return [manifests[0], best] if best and best is not manifests[0] else manifests[:1]
