"""Where reports end: in a run's folder, on the coordinator or, without one, on the node."""

from rdzv.console import plain
from rdzv.curves.events import EventFile
from rdzv.curves.records import Batch, log_name
from rdzv.layout import RunFolder


class Recorder:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._events = EventFile(folder.tensorboard)

    def add(self, batch: Batch) -> None:
        self._events.add(batch)
        if batch.lines:
            self._folder.logs.mkdir(parents=True, exist_ok=True)
            name = log_name(batch.worker)
            with (self._folder.logs / f"worker-{name}.log").open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(f"{plain(line)}\n" for line in batch.lines)
