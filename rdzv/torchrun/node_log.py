"""A node's messages, its workers' prints and the cause of a crash, on their way to the coordinator."""

import os
import shutil
import socket
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import groupby
from pathlib import Path

from rdzv.base.console import current_console, plain
from rdzv.base.errors import RdzvError, Unreachable
from rdzv.base.journal import JOURNAL_VARIABLE, JournalReader
from rdzv.base.paths import fit_for_a_run
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.client.hub import Hub
from rdzv.client.launch import DEFAULT_ID
from rdzv.formats.crash import Crash
from rdzv.formats.metrics import Batch, stamped

MOST_LINES_HELD = 2000
MOST_REQUESTS_QUEUED = 20_000  # while the coordinator is away; the oldest go first


class NodeLog:
    """Only workers know the run's name, so lines are held until one of them has joined its run.

    If the node fails before that, they go to the run that others train under its --rdzv_id, or else under that id.
    """

    def __init__(self, hub: Hub, rdzv_id: str, live_run: Callable[[], str | None] = lambda: None) -> None:
        self._live_run = live_run
        self._hub = hub
        self._name = socket.gethostname()
        self._run = "failed-starts" if rdzv_id == DEFAULT_ID else fit_for_a_run(rdzv_id)
        self._steps = 0
        self._is_in_run = False  # between the jobs of a sweep, prints belong to the next one
        self._has_failed = False
        self._last_words = ""  # the error that ended a worker
        self._cause = ""
        self._held: deque[tuple[str, str]] = deque(maxlen=MOST_LINES_HELD)  # who said it, and the line
        self._requests: deque[Callable[[], None]] = deque(maxlen=MOST_REQUESTS_QUEUED)
        self._lock = threading.RLock()
        self._closing = threading.Event()
        self._folder = Path(tempfile.mkdtemp(prefix="rdzv-"))
        self._journal = JournalReader(self._folder)
        os.environ[JOURNAL_VARIABLE] = str(self._folder)
        current_console.get().listeners.append(self._add_own_line)
        self._queue_ending("")  # this is another try
        self._sender = start_thread(self._keep_sending, "rdzv-node-log")

    def last_words(self) -> str:
        """The error that has just ended a worker, if it was Python's."""
        with self._lock:
            self._read_journal()
            return self._last_words

    def workers_failed(self, how: str, is_final: bool) -> None:
        """`how` is the cause, if no worker has left a better one."""
        with self._lock:
            self._read_journal()
            self._note_failure()
            self._cause = (self._last_words or how) if is_final else ""
            self._last_words = ""

    def close(self, own_error: RdzvError | None) -> None:
        current_console.get().listeners.remove(self._add_own_line)
        with self._lock:
            if own_error:
                self._note_failure()
                self._cause = str(own_error)
                self._add_own_line(f"Error: {own_error}")
            self._read_journal()
            if self._steps or self._has_failed:
                self._queue_lines()
            self._queue_ending(self._cause)
        self._closing.set()
        self._sender.join(timeouts.crash_report if self._cause else timeouts.metrics_flush)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _note_failure(self) -> None:
        self._has_failed = True
        if not self._steps:
            self._run = self._live_run() or self._run

    def _add_own_line(self, line: str) -> None:
        with self._lock:
            self._read_journal()
            self._held.append((self._name, stamped(line, self._hub.clock())))
            if self._steps:
                self._queue_lines()

    def _read_journal(self) -> None:
        clock_offset = self._hub.clock() - time.time()
        for entry in self._journal.new_entries():
            if entry.event == "printed":
                self._held.append((entry.worker, stamped(plain(entry.text), entry.time + clock_offset)))
                if self._is_in_run and len(self._held) == MOST_LINES_HELD:
                    self._queue_lines()
            elif entry.event == "joined":
                self._run, self._steps, self._is_in_run = entry.text, entry.steps, True
                self._queue_lines()
            elif entry.event == "died":
                self._last_words = self._last_words or entry.text
            elif self._is_in_run:
                self._is_in_run = False
                self._queue_lines()
                if entry.text:  # the node may go on, with a sweep's next job
                    self._queue_ending(entry.text)
        if self._is_in_run:
            self._queue_lines()

    def _queue_lines(self) -> None:
        for worker, held in groupby(sorted(self._held, key=lambda each: each[0]), key=lambda each: each[0]):
            batch = Batch(worker=worker, recipe="0", lines=[line for _, line in held])
            self._requests.append(partial(self._hub.record, self._run, batch))
        self._held.clear()

    def _queue_ending(self, cause: str) -> None:
        crash = Crash(node=self._name, cause=cause, steps=self._steps) if cause else None
        self._requests.append(partial(self._hub.set_crash, self._run, crash))

    def _keep_sending(self) -> None:
        request = None
        while request or self._requests or not self._closing.is_set():
            with self._lock:
                self._read_journal()
            try:
                while request := request or (self._requests.popleft() if self._requests else None):
                    _send(request)
                    request = None
            except Unreachable:
                time.sleep(timeouts.retry)
            else:
                self._closing.wait(timeouts.metrics_interval)


def _send(request: Callable[[], None]) -> None:
    """Raises only what is worth another try."""
    try:
        request()
    except Unreachable:
        raise
    except RdzvError:  # such as from the hub of an earlier release
        pass
