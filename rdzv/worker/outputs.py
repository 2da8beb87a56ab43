"""What a worker keeps of its run: curves and checkpoints, here and on the coordinator."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rdzv.base.console import Waiting, warn, worker_name
from rdzv.base.errors import DISK_FIX, DiskError, RdzvError, diverged
from rdzv.base.identity import Identity, digest
from rdzv.base.paths import RunFolder
from rdzv.base.timeouts import timeouts
from rdzv.client.hub import Hub
from rdzv.client.outbox import MetricsOutbox
from rdzv.formats.manifest import Position
from rdzv.formats.metrics import Batch, local_clock
from rdzv.formats.recorder import Recorder
from rdzv.worker.checkpoints.earlier_run import EarlierRun
from rdzv.worker.checkpoints.manager import CheckpointManager
from rdzv.worker.checkpoints.state import State
from rdzv.worker.settings import Settings


class RunOutputs:
    def __init__(self, folder: RunFolder, hub: Hub | None, identity: Identity, settings: Settings) -> None:
        try:
            folder.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            problem = f"Cannot keep checkpoints in {folder.root}: {error.strerror}."
            raise RdzvError(f"{problem} Choose another folder.") from error
        self.folder = folder
        self.earlier_run: EarlierRun | None = None
        if earlier := settings.continue_from:
            if earlier.casefold() == folder.name.casefold():  # one folder, on Windows and macOS
                raise RdzvError(f"Run {earlier} cannot continue from itself. Give the new run another name.")
            self.earlier_run = EarlierRun(RunFolder(folder.root, earlier), hub, identity, settings.same_to_continue)
        deliver = partial(hub.record, folder.name) if hub else partial(_record_here, Recorder(folder), folder)
        self.outbox = MetricsOutbox(
            folder.outbox, deliver, worker_name(), digest(identity.adjustable), hub.clock if hub else local_clock
        )
        self.checkpoints = CheckpointManager(
            folder, hub, identity, settings.checkpoint_keep, self.outbox.wait_until_delivered
        )
        self.saved = Position().order
        self._weights_metadata = settings.weights_metadata
        self._every_seconds = settings.checkpoint_every_seconds
        self._saved_at = time.monotonic()
        self._leave_by: float | None = None

    @property
    def save_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._every_seconds and not self.checkpoints.is_writing

    def save(self, state: State, position: Position) -> None:
        if position.order > self.saved:
            if state.has_nan():
                raise diverged(f"The weights turned NaN at step {position.step}.")
            self.checkpoints.save(replace(state.capture(), weights_metadata=self._weights_metadata), position)
            self.saved, self._saved_at = position.order, time.monotonic()

    def deliver_before_leaving(self, is_hurried: Callable[[], bool], has_crashed: bool = False) -> bool:
        """A worker in a hurry leaves what is on its disk for the next start, but not what is only in memory."""
        deadline = self._leave_by = self._leave_by or time.monotonic() + timeouts.leaver_upload

        def give_up() -> bool:
            is_late = time.monotonic() > deadline
            if self.checkpoints.is_only_in_memory:
                if is_hurried():
                    warn(
                        f"Step {self.saved[0]} is only in memory. It is lost at a second Ctrl-C, "
                        "or when torchrun ends this worker, 30 s after the first."
                    )
                return has_crashed and is_late
            return (has_crashed or is_hurried()) and (is_late or bool(self._trouble))

        return self.deliver(give_up)

    def deliver(self, give_up: Callable[[], bool]) -> bool:
        """Wait until the coordinator has everything or, without one, this disk."""
        self.checkpoints.hurry = True
        waiting = Waiting(quiet_seconds=2)
        while not (self.outbox.wait_until_delivered(0.2) and self.checkpoints.wait_until_delivered(0.2)):
            self.checkpoints.finish_writing()
            if give_up():
                return False
            trouble = self._trouble
            reason = f"{trouble} Still trying." if trouble else "Sending it to the coordinator."
            waiting.because(f"Step {self.saved[0]} is not safe yet. {reason}")
        return True

    def close(self) -> None:
        self.checkpoints.close()
        self.outbox.close()

    @property
    def _trouble(self) -> str | None:
        return self.checkpoints.trouble or self.outbox.trouble


def _record_here(recorder: Recorder, folder: RunFolder, batch: Batch) -> None:
    try:
        recorder.add(batch)
    except OSError as error:
        raise DiskError(f"Cannot write to {folder.path}: {error.strerror}. {DISK_FIX}") from error
