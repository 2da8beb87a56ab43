"""The checkpoints of a worker that holds only a part of the state: it saves that part, and reads it from a whole."""

from contextlib import suppress
from functools import partial

from rdzv.client.access import patiently
from rdzv.formats.checkpoint_dir import CheckpointDir
from rdzv.formats.manifest import Damaged, FileName, Manifest, Part
from rdzv.formats.parts import assemble, discard_parts, part_dir, part_dirs
from rdzv.worker.checkpoints.manager import CheckpointManager, Found


class PartArchive(CheckpointManager):
    """The wholes are on the coordinator. Without one, all workers must share this folder."""

    def become(self, part: Part) -> None:
        self.finish_writing()
        self._part = part

    def newest_whole(self) -> Manifest | None:
        hub = self._hub
        manifest = patiently(partial(hub.newest, self._folder.name)) if hub else self._shelf.newest_whole()
        if manifest:
            self._require_same_run(Found(manifest, on_hub=hub is not None))
        return manifest

    def read(self, whole: Manifest, name: FileName, offset: int, size: int) -> bytes:
        """Raises `Damaged` if the checkpoint is no longer there."""
        if self._hub:
            return patiently(partial(self._hub.read, self._folder.name, whole, name, offset, size))
        try:
            with (self._shelf.folder / whole.name / name).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise Damaged(f"{name} cannot be read ({error.strerror})") from error

    def discard_parts_up_to(self, whole: Manifest) -> None:
        with suppress(OSError):  # on a read-only disk, they stay until the next time
            discard_parts(self._folder, whole)

    def _target(self) -> tuple[CheckpointDir, int]:
        assert self._part
        return part_dir(self._folder, self._part), 1

    def _after_writing(self, manifest: Manifest) -> None:
        if not self._hub:
            assemble(self._folder, manifest, self._keep)

    def _shelves(self) -> list[CheckpointDir]:
        """Also what an earlier process left: its peers' parts may be waiting for it on the coordinator."""
        own = [part_dir(self._folder, self._part)] if self._part else []
        others = [each for each in part_dirs(self._folder) if each.folder not in [shelf.folder for shelf in own]]
        return [*own, self._shelf, *others]
