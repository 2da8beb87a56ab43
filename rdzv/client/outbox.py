"""A worker's reports on their way out. They wait on disk, so neither a sleeping Mac nor a crash loses them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rdzv.base.console import current_console, say, warn
from rdzv.base.errors import DiskError, Unreachable
from rdzv.base.files import replacing
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.formats.metrics import MOST_IN_A_BATCH, Batch, Point, Value, local_clock, stamped

PORTION_CHARACTERS = 1 << 20
NUMBER_CHARACTERS = 70  # the most that a point with a number takes, besides its tag


class MetricsOutbox:
    def __init__(
        self,
        folder: Path,
        deliver: Callable[[Batch], None],
        worker: str,
        recipe: str,
        clock: Callable[[], float] = local_clock,
    ) -> None:
        self._clock = clock
        self._folder = folder
        self._deliver = deliver
        self._blank = Batch(worker=worker, recipe=recipe)
        self._points: list[Point] = []
        self._lines: list[str] = []
        self._queue: deque[tuple[Path, str]] = deque(_leftovers(folder))  # as JSON, which is small
        self._lock = threading.Lock()
        self._sealing = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._warned = False
        self._reached = 0
        self._has_trained = False  # until then lines are held, so that a worker that is turned away leaves no run
        self.trouble: str | None = None
        current_console.get().listeners.append(self.add_line)
        start_thread(self._keep_delivering, "rdzv-outbox")

    def add(self, tag: str, step: int, value: Value) -> None:
        self._reached = step
        with self._lock:
            self._points.append((tag, step, value, time.time()))
            self._has_trained = True

    def adopt(self, points: list[Point]) -> None:
        with self._lock:
            self._points += points
            self._has_trained = True

    def add_line(self, line: str) -> None:
        with self._lock:
            self._lines.append(stamped(line, self._clock()))

    def undelivered(self) -> list[Point]:
        """For a worker that heals from this one, in case this one dies before it can deliver them."""
        with self._sealing, self._lock:
            batches = [Batch.model_validate_json(text) for _, text in tuple(self._queue)]
            return [point for batch in batches if not batch.is_leftover for point in batch.points] + self._points

    def seal(self) -> None:
        """Queue what has been added so far, and put it on disk."""
        with self._sealing:
            with self._lock:
                if not self._has_trained:
                    return
                points, lines, self._points, self._lines = self._points, self._lines, [], []
            for number, contents in enumerate(_in_batches(points, lines)):
                text = self._blank.model_copy(update=contents).model_dump_json()
                path = self._folder / f"{time.time_ns()}-{id(self)}-{number:09}.json"
                with suppress(OSError), replacing(path) as scratch:  # with a full disk, memory has to do
                    scratch.write_text(text, encoding="utf-8")
                self._queue.append((path, text))

    def wait_until_delivered(self, seconds: float) -> bool:
        self.seal()
        self._wake.set()
        deadline = time.monotonic() + seconds
        while self._queue and time.monotonic() < deadline:
            time.sleep(0.01)
        return not self._queue

    def close(self) -> None:
        current_console.get().listeners.remove(self.add_line)
        self.wait_until_delivered(0 if self.trouble else timeouts.metrics_flush)
        self._closed = True
        self._wake.set()
        with suppress(OSError):
            self._folder.rmdir()

    def _keep_delivering(self) -> None:
        while not self._closed:
            self._wake.clear()
            self.seal()
            while self._queue and self._send(self._queue[0][1]):
                with suppress(OSError):
                    self._queue[0][0].unlink()
                self._queue.popleft()
            self._wake.wait(timeouts.metrics_interval)

    def _send(self, text: str) -> bool:
        """False if it is worth another try."""
        try:
            self._deliver(Batch.model_validate_json(text).model_copy(update={"reached": self._reached}))
        except Unreachable as error:
            self.trouble = str(error)
            if isinstance(error, DiskError):
                warn(f"{error} The curves wait here until then.")
            return False
        except Exception as error:  # no other try would help, and the rest must not wait behind this batch
            if not self._warned:
                self._warned = True
                say(f"Warning: some metrics could not be recorded. {error}")
        self.trouble = None
        return True


def _in_batches(points: list[Point], lines: list[str]) -> Iterator[dict[str, Any]]:
    """No request may be too large for the hub. Images and the like go apart, so that a refusal costs no curve."""
    plain = [point for point in points if not isinstance(point[2], dict)]
    rich = [point for point in points if isinstance(point[2], dict)]
    for some_points, some_lines in zip_longest(_in_portions(plain), _in_portions(lines)):
        yield {"points": some_points or [], "lines": some_lines or []}
    yield from ({"points": some_points} for some_points in _in_portions(rich))


def _in_portions(items: Sequence[Any]) -> Iterator[list[Any]]:
    portion: list[Any] = []
    size = 0
    for item in items:
        own_size = NUMBER_CHARACTERS + len(item[0]) if _is_number(item) else len(str(item))
        if portion and (len(portion) == MOST_IN_A_BATCH or size + own_size > PORTION_CHARACTERS):
            yield portion
            portion, size = [], 0
        portion.append(item)
        size += own_size
    if portion:
        yield portion


def _is_number(item: Any) -> bool:
    return isinstance(item, tuple) and isinstance(item[2], float)


def _leftovers(folder: Path) -> list[tuple[Path, str]]:
    found = []
    for path in sorted(folder.glob("*.json")):
        with suppress(OSError, ValueError):
            batch = Batch.model_validate_json(path.read_bytes())
            found.append((path, batch.model_copy(update={"is_leftover": True}).model_dump_json()))
    return found
