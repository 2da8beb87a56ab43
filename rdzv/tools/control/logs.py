"""A run's logs as one timeline."""

import re
from collections.abc import Iterable
from itertools import count, takewhile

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
        sizes = {(run, name.replace("@", "/")): size for run in runs for name, size in self._hub.log_sizes(run).items()}
        self._read = dict.fromkeys(sizes, 0) | self._read
        entries = []
        for (run, worker), size in sorted(sizes.items()):
            if size > (start := self._read[run, worker]) and self.is_wanted(worker):
                whole_lines = b"".join(self._hub.log(run, log_name(worker), start, size).rpartition(b"\n")[:2])
                self._read[run, worker] += len(whole_lines)
                parts = _ENTRY.split(plain(whole_lines.decode(errors="replace").replace("\r\n", "\n")))
                stamped = zip(["", *parts[1::2]], parts[::2], strict=True)
                entries += [(time, worker, text.rstrip().replace("\n", "\n    ")) for time, text in stamped if text]
        width = max(map(len, self.workers), default=0)
        entries.sort(key=lambda entry: entry[0])
        return [f"{time}  {plain_name(worker):{width}}  {text}" for time, worker, text in entries]

    def is_wanted(self, worker: str) -> bool:
        if self._node is None or is_of_node(worker, self._node):
            return True
        # Version 0.1.0 called a node's workers pc-0, pc-1 and so on.
        name, known = log_name(self._node).lower(), [each.lower() for each in self.workers]
        numbered = takewhile(known.__contains__, (f"{name}-{number}" for number in count()))
        return not any(is_of_node(each, name) for each in known) and worker.lower() in numbered


def is_of_node(worker: str, node: str) -> bool:
    """`node` may also name one worker."""
    name = log_name(worker).lower()
    return log_name(node).lower() in (name, name.partition("@")[0])
