"""Deciding which tensors a save need not copy. It goes by their checksums alone, never by `requires_grad`."""

from collections.abc import Collection
from contextlib import suppress

import torch

from rdzv.base.console import count
from rdzv.base.errors import RdzvError
from rdzv.formats.manifest import MODEL, Manifest, Unchanged
from rdzv.formats.snapshot import Snapshot, lone_file
from rdzv.formats.unchanged_files import UnchangedFiles

SMALLEST_BYTES = 16 << 10  # a smaller tensor is not worth a file and a request of its own


class TensorHistory:
    def __init__(self) -> None:
        self._seen_since: dict[str, int] = {}  # by checksum: the step
        self._stored: dict[str, Unchanged] = {}  # by checksum
        self._reloaded: dict[str, str] = {}  # by path: the checksum of what the script loaded

    def begin(self, state: Snapshot, reloaded_weights: Collection[str]) -> None:
        """`state` is as the script built it."""
        if unknown := [key for key in reloaded_weights if f"{MODEL}/{key}" not in state.tensors]:
            raise RdzvError(f"reloaded_weights names {unknown[0]!r}, which is no tensor in the model's state_dict.")
        self._reloaded = {(path := f"{MODEL}/{key}"): state.checksums[path] for key in sorted(reloaded_weights)}
        self.observe(state, 0)

    def observe(self, state: Snapshot, step: int) -> None:
        self._seen_since = {each: self._seen_since.get(each, step) for each in state.checksums.values()}
        self._stored = {checksum: file for checksum, file in self._stored.items() if checksum in self._seen_since}

    def adopt(self, manifest: Manifest) -> None:
        """Learn of the files of a checkpoint that is being loaded."""
        self._stored |= {file.checksum: file for file in manifest.unchanged.values() if file.checksum}

    def still_reloaded(self, state: Snapshot) -> dict[str, str]:
        return {path: checksum for path, checksum in self._reloaded.items() if state.checksums.get(path) == checksum}

    def store_unchanged(self, state: Snapshot, step: int, files: UnchangedFiles) -> dict[str, Unchanged]:
        """See that each tensor which is the same as at an earlier step has its file. Gives these by path.

        A file is written at once, because training may change the tensor as soon as it goes on.
        """
        self.observe(state, step)
        reloaded, unchanged = self.still_reloaded(state), {}
        for path, tensor in state.tensors.items():
            checksum = state.checksums[path]
            is_old = self._seen_since[checksum] < step or checksum in self._stored
            if is_old and tensor.nbytes >= SMALLEST_BYTES and path not in reloaded:
                with suppress(OSError):  # it is then saved with the changed ones, which have a way past a full disk
                    unchanged[path] = self._file_for(tensor, checksum, files)
        return unchanged

    def _file_for(self, tensor: torch.Tensor, checksum: str, files: UnchangedFiles) -> Unchanged:
        known = self._stored.get(checksum)
        if not (known and files.path(known).exists()):
            known = self._stored[checksum] = Unchanged(**files.add(lone_file(tensor)).model_dump(), checksum=checksum)
        return known


def already_held(manifest: Manifest, state: Snapshot) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors that need not be read, because `state` has them."""
    held = state.matching({path: file.checksum for path, file in manifest.unchanged.items()} | manifest.reloaded)
    if differing := [path.removeprefix(f"{MODEL}/") for path in manifest.reloaded if path not in held]:
        raise RdzvError(
            f"The checkpoint of step {manifest.position.step} was trained on other pretrained weights than this "
            f"worker has loaded. They differ in {count(len(differing), 'tensor')}, the first of which is "
            f"{differing[0]}. Nothing was changed. Load the same weights, with the same library versions, "
            "or give this run another name."
        )
    return held


def write_missing_files(manifest: Manifest, state: Snapshot, files: UnchangedFiles) -> None:
    """Those whose tensors `state` has. That spares a download, and repairs a damaged file."""
    missing = {path: file.checksum for path, file in manifest.unchanged.items() if not files.has(file)}
    for path, tensor in state.matching(missing).items() if missing else ():
        if not files.has(manifest.unchanged[path]):  # tied weights have one file
            files.add(lone_file(tensor))
