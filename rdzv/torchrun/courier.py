"""Carrying what `rdzv.keep_checkpoint` has stored to the hub. torchrun does that, as it outlives its workers."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from rdzv.base.console import Waiting, say
from rdzv.base.errors import RdzvError, Unreachable
from rdzv.base.paths import RunFolder
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.client.hub import Hub
from rdzv.formats.checkpoint_dir import CheckpointDir
from rdzv.integrations.kept import CHECKPOINTS_KEPT, KEEPING_VARIABLE, Keeping
from rdzv.worker.checkpoints.upload import Backlog, Uploader

LOOK_EVERY_SECONDS = 0.25


class Courier:
    def __init__(self, hub: Hub, folder: RunFolder) -> None:
        self._hub = hub
        self._folder = folder
        self._checkpoints = CheckpointDir(folder.checkpoints, say)
        self._is_awaited = False  # then an upload may fill the link
        self._uploader = Uploader(hub, folder, CHECKPOINTS_KEPT, lambda _: True, lambda: self._is_awaited)
        self._delivered: set[str] = set()  # the names in the folder, when the hub last had the newest
        self._closed = threading.Event()
        start_thread(self._keep_delivering, "rdzv-courier")

    def deliver(self, give_up: Callable[[], object]) -> bool:
        """Wait until the hub has this node's newest checkpoint."""
        waiting, self._is_awaited = Waiting(quiet_seconds=2), True
        try:
            while self._names() != self._delivered:
                if give_up():
                    return False
                waiting.because(
                    f"Sending the last checkpoint to the coordinator. {self._uploader.trouble or ''}".strip()
                )
                time.sleep(LOOK_EVERY_SECONDS / 5)
        finally:
            self._is_awaited = False
        return True

    def newest(self, check: Callable[[], None]) -> int:
        """The number of the newest whole checkpoint on the hub, once it has this node's. 0 if there is none."""
        deadline = time.monotonic() + timeouts.leaver_upload

        def is_stuck() -> bool:
            check()
            return time.monotonic() > deadline and bool(self._uploader.trouble)

        if not self.deliver(give_up=is_stuck):
            say(f"Warning: going on without this PC's last checkpoint. {self._uploader.trouble}")
        waiting = Waiting()
        while True:
            try:
                is_kept = any(each.kept for each in self._hub.manifests(self._folder.name)[:1])
                whole = self._hub.newest(self._folder.name, check_unchanged=True) if is_kept else None
                return whole.position.step if whole else 0
            except Unreachable as error:
                check()
                waiting.because(f"{error} Still trying.")
                time.sleep(timeouts.retry)
            except RdzvError as error:
                if "404: Not Found" not in str(error):  # from the hub of an earlier release, which has none
                    raise
                return 0

    def tell_workers(self, resume_from: int, script: str) -> None:
        keeping = Keeping(directory=self._folder.root, run=self._folder.name, resume_from=resume_from, script=script)
        os.environ[KEEPING_VARIABLE] = keeping.model_dump_json()

    def close(self) -> None:
        deadline = time.monotonic() + timeouts.leaver_upload
        if not self.deliver(give_up=lambda: time.monotonic() > deadline or self._uploader.trouble):
            say(f"The last checkpoint is only in {self._folder.path}. The same command on this PC delivers it.")
        self._closed.set()

    def _names(self) -> set[str]:
        return {path.name for path in self._checkpoints.folder.glob("step-*")}

    def _keep_delivering(self) -> None:
        while not self._closed.wait(timeouts.retry if self._uploader.trouble else LOOK_EVERY_SECONDS):
            if (names := self._names()) != self._delivered and self._try_to_deliver():
                self._delivered = names

    def _try_to_deliver(self) -> bool:
        """A Replica that has this folder delivers its own."""
        with suppress(OSError, RdzvError):
            if any(each.kept for each in self._checkpoints.manifests()[:1]):
                return self._uploader.deliver(partial(Backlog, [self._checkpoints]))
        return True
