"""A node's own messages, such as a dead worker's traceback, on their way to its run's log."""

import shutil
import socket
import tempfile
from pathlib import Path

from rdzv.curves.journal import Journal
from rdzv.hub.client import Hub
from rdzv.membership import decisions
from rdzv.membership.records import View


class NodeLog:
    """Only workers know the run's name, so lines are held until one of any node has shown it."""

    def __init__(self, hub: Hub) -> None:
        self._run = ""
        self._outbox = Path(tempfile.mkdtemp(prefix="rdzv-"))
        self._journal = Journal(
            self._outbox, lambda batch: hub.record(self._run, batch), socket.gethostname(), "0", hub.clock
        )

    def look_for_run(self, workers: View) -> None:
        if workers.members and workers.generation and workers.generation.state == "open":
            self._run = decisions.by_seniority(workers)[0].identity.adjustable["run"]
            self._journal.adopt([])

    def close(self) -> None:
        self._journal.close()
        shutil.rmtree(self._outbox, ignore_errors=True)
