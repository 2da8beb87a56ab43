"""A program that the coordinator runs, and starts again when it dies."""

import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from rdzv.base.orphans import OrphanGuard
from rdzv.base.timeouts import timeouts


class Child:
    def __init__(
        self, name: str, command: Sequence[str], log: Path, guard: OrphanGuard, env: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.quick_deaths = 0  # in a row
        self._command = command
        self._log = log
        self._guard = guard
        self._env = env
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_bytes(b"")
        self._start()

    @property
    def has_died(self) -> bool:
        return self._process.poll() is not None

    def log_tail(self) -> str:
        lines = self._log.read_text(encoding="utf-8", errors="replace").splitlines()[-3:]
        return "\n  ".join([f"The end of {self._log}:", *(line[:400] for line in lines)])

    def restart(self) -> None:
        was_quick = time.monotonic() - self._started_at < timeouts.child_quick_death
        self.quick_deaths = self.quick_deaths + 1 if was_quick else 0
        self._start()

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(timeouts.child_stop)
        except subprocess.TimeoutExpired:  # etcd waits for its watchers to hang up
            self._process.kill()
            self._process.wait()

    def _start(self) -> None:
        with ExitStack() as opened:
            log: BinaryIO | int = subprocess.DEVNULL
            with suppress(OSError):  # a disk that has turned read-only must not stop the coordinator
                log = opened.enter_context(self._log.open("ab"))
            # In a session of its own, so that Ctrl-C reaches only us and we stop things in order.
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self._env, start_new_session=True
            )
        self._started_at = time.monotonic()
        self._guard.watch(self._process.pid)
