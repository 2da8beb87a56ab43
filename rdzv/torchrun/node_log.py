"""A node's own messages, such as a dead worker's traceback, on their way to its run's log."""

import shutil
import socket
import tempfile
from pathlib import Path

from rdzv.base.paths import fit_for_a_run
from rdzv.client.hub import Hub
from rdzv.client.launch import DEFAULT_ID
from rdzv.client.outbox import MetricsOutbox
from rdzv.membership import decisions
from rdzv.membership.records import View


class NodeLog:
    """Only workers know the run's name, so lines are held until a worker of any node has published it.

    If the node fails before that, they go under its --rdzv_id.
    """

    def __init__(self, hub: Hub, rdzv_id: str) -> None:
        self._fallback = "failed-starts" if rdzv_id == DEFAULT_ID else fit_for_a_run(rdzv_id)
        self.has_failed = False
        self._run = ""
        self._folder = Path(tempfile.mkdtemp(prefix="rdzv-"))
        self._outbox = MetricsOutbox(
            self._folder, lambda batch: hub.record(self._run, batch), socket.gethostname(), "0", hub.clock
        )

    def look_for_run(self, workers: View) -> None:
        if workers.members and workers.generation and workers.generation.state == "open":
            self._run = decisions.by_seniority(workers)[0].identity.adjustable["run"]
            self._outbox.adopt([])

    def close(self) -> None:
        if self.has_failed and not self._run:
            self._run = self._fallback
            self._outbox.adopt([])
        self._outbox.close()
        shutil.rmtree(self._folder, ignore_errors=True)
