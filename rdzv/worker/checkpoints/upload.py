"""Copying checkpoints to the coordinator, from a folder or from memory."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rdzv.base.errors import Unreachable
from rdzv.client.hub import Hub
from rdzv.formats.manifest import FileName, Manifest
from rdzv.formats.tensor_file import Pieces, Read, read_file, read_pieces


class Upload:
    """One checkpoint, which stays readable until `close`, whatever is pruned meanwhile.

    On Linux and macOS an open file outlives its name. On Windows its folder cannot be pruned until it is closed.
    """

    def __init__(self, manifest: Manifest, files: Mapping[FileName, Read], close: Callable[[], None]) -> None:
        self.manifest = manifest
        self.close = close
        self.has_begun = False
        self._files = files

    @staticmethod
    def from_folder(manifest: Manifest, folder: Path) -> "Upload":
        with ExitStack() as opened:
            files = {name: opened.enter_context((folder / name).open("rb")) for name in manifest.files}
            reads: dict[FileName, Read] = {name: partial(read_file, file) for name, file in files.items()}
            return Upload(manifest, reads, opened.pop_all().close)

    @staticmethod
    def from_memory(manifest: Manifest, files: Mapping[FileName, Pieces]) -> "Upload":
        return Upload(manifest, {name: partial(read_pieces, pieces) for name, pieces in files.items()}, lambda: None)

    def read(self, name: FileName, offset: int, size: int) -> bytes:
        self.has_begun = True
        return self._files[name](offset, size)


class Uploader:
    """An upload that has begun is finished first. If each new save took its place, a slow link would deliver none."""

    def __init__(self, hub: Hub, run: str, keep: int, hurry: Callable[[], bool]) -> None:
        self._upload = partial(hub.upload, run, keep=keep, hurry=hurry)
        self._interrupted: Upload | None = None

    def resume(self) -> None:
        if upload := self._interrupted:
            self._interrupted = None
            self.send(upload)

    def send(self, upload: Upload) -> bool:
        """False if another node is sending, so that we should ask again."""
        try:
            return self._upload(upload.manifest, upload.read)
        except Unreachable:
            self._interrupted = upload if upload.has_begun else None
            raise
        finally:
            if upload is not self._interrupted:
                upload.close()

    def close(self) -> None:
        if self._interrupted:
            self._interrupted.close()
