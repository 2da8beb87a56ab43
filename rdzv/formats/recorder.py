"""Where reports end: in a run's folder, on the coordinator or, without one, on the node."""

from rdzv.base.console import plain
from rdzv.base.paths import RunFolder
from rdzv.formats.event_file import EventFile
from rdzv.formats.metrics import Batch, log_name


class Recorder:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._events = EventFile(folder.tensorboard)

    def add(self, batch: Batch) -> None:
        self._events.add(batch)
        if batch.points and not batch.is_leftover:
            self._folder.crash.unlink(missing_ok=True)  # the run goes on
        if batch.lines:
            self._folder.logs.mkdir(parents=True, exist_ok=True)
            name = log_name(batch.worker)
            with (self._folder.logs / f"worker-{name}.log").open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(f"{plain(line)}\n" for line in batch.lines)
