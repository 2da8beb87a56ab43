"""A run's logs as one timeline."""

import re

from rdzv.console import plain, plain_name
from rdzv.curves.records import log_name
from rdzv.errors import RdzvError
from rdzv.hub.client import Hub

_ENTRY = re.compile(r"^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) ", re.MULTILINE)


class Timeline:
    def __init__(self, hub: Hub, run: str, node: str | None) -> None:
        self._hub = hub
        self._run = run
        self._node = node
        self._read: dict[str, int] = {}

    def news(self) -> list[str]:
        """The entries since the last call, by time. A traceback is one entry."""
        sizes = self._hub.log_sizes(self._run)
        entries = []
        for worker in self._wanted(sorted(sizes)):
            if sizes[worker] > (start := self._read.get(worker, 0)):
                whole_lines = b"".join(self._hub.log(self._run, worker, start, sizes[worker]).rpartition(b"\n")[:2])
                self._read[worker] = start + len(whole_lines)
                parts = _ENTRY.split(plain(whole_lines.decode(errors="replace").replace("\r\n", "\n")))
                entries += [
                    (time, worker, text) for time, text in zip(["", *parts[1::2]], parts[::2], strict=True) if text
                ]
        width = max(map(len, sizes), default=0)
        entries.sort(key=lambda entry: entry[0])
        return [
            f"{time}  {plain_name(worker):{width}}  " + text.rstrip().replace("\n", "\n    ")
            for time, worker, text in entries
        ]

    def _wanted(self, workers: list[str]) -> list[str]:
        if self._node is None:
            return workers
        # A node with several workers has a log for each, with its number added.
        if wanted := [each for each in workers if re.fullmatch(rf"{log_name(self._node)}(-\d+)?", each, re.IGNORECASE)]:
            return wanted
        raise RdzvError(f"Run {self._run} has no log of a node called {self._node}. It has: {', '.join(workers)}.")
