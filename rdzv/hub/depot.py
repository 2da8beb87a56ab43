"""Where a run's offers go: a whole checkpoint to the run's shelf, and a part to its own until the rest are in."""

from collections.abc import Callable
from pathlib import Path

from rdzv.checkpoint.assembly import assemble, shelf_of
from rdzv.checkpoint.manifest import FileName, Manifest
from rdzv.checkpoint.shelf import Shelf
from rdzv.console import say
from rdzv.hub.intake import Intake
from rdzv.hub.messages import Answer, Offer
from rdzv.layout import RunFolder


class Depot:
    def __init__(self, folder: RunFolder, note: Callable[[str], None]) -> None:
        self._folder = folder
        self._note = note
        self._wholes = Intake(Shelf(folder.checkpoints, say), self._note_arrival)
        self._parts: dict[Path, Intake] = {}
        self._senders: dict[str, Intake] = {}  # each sends one thing at a time

    def consider(self, offer: Offer) -> Answer:
        manifest = Manifest.from_text(offer.manifest)
        if manifest.part is None:
            return self._pass_on(self._wholes, manifest, offer.sender, offer.keep)
        if not self._wholes.wants(manifest):
            return Answer(state="done")
        shelf = shelf_of(self._folder, manifest.part)
        intake = self._parts.setdefault(shelf.folder, Intake(shelf, lambda _: None))
        answer = self._pass_on(intake, manifest, offer.sender, keep=1)
        if answer.state == "done" and assemble(self._folder, manifest, offer.keep):
            self._note_arrival(manifest)
        return answer

    def append(self, sender: str, name: FileName, offset: int, chunk: bytes) -> bool:
        intake = self._senders.get(sender)
        return intake is not None and intake.append(sender, name, offset, chunk)

    def _pass_on(self, intake: Intake, manifest: Manifest, sender: str, keep: int) -> Answer:
        self._senders.pop(sender, None)
        if (answer := intake.consider(manifest, sender, keep)).state == "send":
            self._senders[sender] = intake
        return answer

    def _note_arrival(self, manifest: Manifest) -> None:
        self._note(f"The checkpoint of step {manifest.position.step} is safe here.")
