"""A run's logs as one timeline."""

import re
from collections.abc import Iterable

from rdzv.base.console import plain, plain_name
from rdzv.client.hub import Hub
from rdzv.formats.metrics import log_name

_ENTRY = re.compile(r"^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) ", re.MULTILINE)


class Timeline:
    def __init__(self, hub: Hub, node: str | None) -> None:
        self._hub = hub
        self._node = node
        self._read: dict[tuple[str, str], int] = {}

    @property
    def workers(self) -> list[str]:
        """Those with a log, wanted or not, as of the last `new_entries`."""
        return sorted({worker for _, worker in self._read})

    def new_entries(self, runs: Iterable[str]) -> list[str]:
        """The entries since the last call, by time. A traceback is one entry."""
        sizes = {(run, worker): size for run in runs for worker, size in self._hub.log_sizes(run).items()}
        entries = []
        for (run, worker), size in sorted(sizes.items()):
            if size > (start := self._read.setdefault((run, worker), 0)) and self.is_wanted(worker):
                whole_lines = b"".join(self._hub.log(run, worker, start, size).rpartition(b"\n")[:2])
                self._read[run, worker] += len(whole_lines)
                parts = _ENTRY.split(plain(whole_lines.decode(errors="replace").replace("\r\n", "\n")))
                stamped = zip(["", *parts[1::2]], parts[::2], strict=True)
                entries += [(time, worker, text.rstrip().replace("\n", "\n    ")) for time, text in stamped if text]
        width = max(map(len, self.workers), default=0)
        entries.sort(key=lambda entry: entry[0])
        return [f"{time}  {plain_name(worker):{width}}  {text}" for time, worker, text in entries]

    def is_wanted(self, worker: str) -> bool:
        """A node with several workers has a log for each, numbered from 0. Without pc-0, pc-2 is another machine."""
        if self._node is None:
            return True
        name = log_name(self._node).lower()
        number = r"(-\d+)?" if f"{name}-0" in map(str.lower, self.workers) else ""
        return bool(re.fullmatch(name + number, worker.lower()))
