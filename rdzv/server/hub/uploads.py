"""Where a run's uploads go. A part waits in a folder of its own until the other parts have arrived."""

from collections.abc import Callable
from pathlib import Path

from rdzv.base.console import say
from rdzv.base.paths import RunFolder
from rdzv.formats.checkpoint_dir import CheckpointDir
from rdzv.formats.hub_messages import Answer, Offer
from rdzv.formats.manifest import Manifest
from rdzv.formats.parts import assemble, discard_parts, part_dir
from rdzv.server.hub.upload_slot import UploadSlot


class UploadReceiver:
    def __init__(self, folder: RunFolder, log: Callable[[str], None]) -> None:
        self._folder = folder
        self._log = log
        self._wholes = UploadSlot(CheckpointDir(folder.checkpoints, say), self._log_arrival)
        self._parts: dict[Path, UploadSlot] = {}
        self._senders: dict[str, UploadSlot] = {}  # each sends one thing at a time

    def consider(self, offer: Offer) -> Answer:
        manifest = Manifest.from_text(offer.manifest)
        if manifest.part is None:
            return self._pass_on(self._wholes, manifest, offer.sender, offer.keep)
        if not self._wholes.wants(manifest):
            return Answer(state="done")
        directory = part_dir(self._folder, manifest.part)
        slot = self._parts.setdefault(directory.folder, UploadSlot(directory, lambda _: None))
        answer = self._pass_on(slot, manifest, offer.sender, keep=1)
        if answer.state == "done" and assemble(self._folder, manifest, offer.keep):
            self._log_arrival(manifest)
            # No further part will need the team's unchanged shards.
            if manifest.position.step == manifest.steps or manifest.has_stopped_early:
                discard_parts(self._folder, manifest)
        return answer

    def append(self, sender: str, name: str, offset: int, chunk: bytes) -> bool:
        slot = self._senders.get(sender)
        return slot is not None and slot.append(sender, name, offset, chunk)

    def _pass_on(self, slot: UploadSlot, manifest: Manifest, sender: str, keep: int) -> Answer:
        self._senders.pop(sender, None)
        if (answer := slot.consider(manifest, sender, keep)).state == "send":
            self._senders[sender] = slot
        return answer

    def _log_arrival(self, manifest: Manifest) -> None:
        which = manifest.kept or f"of step {manifest.position.step}"
        self._log(f"The checkpoint {which} is safe here.")
