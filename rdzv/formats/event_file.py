"""A run's TensorBoard file, which holds each tag's steps once and in order.

Every worker reports every step, and steps are run again after a resume, so the first report of a step wins.
When a report cannot be appended (it fills a gap, or the recipe has changed), the file is replaced by a new one.
"""

import struct
import time
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from rdzv.base.console import plain_name
from rdzv.base.files import replacing
from rdzv.formats.audio import decode_audio
from rdzv.formats.event_frames import HEAD_BYTES, TAIL_BYTES, framed
from rdzv.formats.images import decode_image
from rdzv.formats.metrics import HPARAMS, Batch, Point, Value

_PREFIX = "events.out.tfevents."

_Record = tuple[int, str, bytes]  # step, tag, the framed event


class EventFile:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None
        self._known_bytes = 0
        self._steps: dict[str, array[int]] = defaultdict(lambda: array("q"))

    def add(self, batch: Batch) -> None:
        if not batch.points:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / ".lock"):  # without a hub, two nodes may share this folder
            self._catch_up()
            points = sorted({point[:2]: point for point in batch.points}.values(), key=lambda point: point[1])
            if self._path is None or self._path.suffix != f".{batch.recipe}":
                if self._path is None or not batch.is_leftover:
                    kept = [record for record in self._records() if _comes_before(record, points[0])]
                    self._replace([*kept, *_as_records(points)], batch.recipe)
                return
            last = {tag: steps[-1] for tag, steps in self._steps.items() if steps}
            points = [point for point in points if point[1] > last.get(point[0], -1) or not self._has(*point[:2])]
            if any(step < last.get(tag, -1) for tag, step, _, _ in points):
                self._replace([*self._records(), *_as_records(points)], batch.recipe)
            else:
                self._append(self._path, points)

    def numbers(self) -> dict[str, list[tuple[int, float]]]:
        """Each curve's steps and values."""
        curves = defaultdict(list)
        if self._folder.exists():
            with FileLock(self._folder / ".lock"):
                self._catch_up()
                for step, tag, frame in self._records():
                    value = event_pb2.Event.FromString(frame[HEAD_BYTES:-TAIL_BYTES]).summary.value[0]
                    if value.HasField("simple_value"):
                        curves[tag].append((step, value.simple_value))
        return curves

    def last_step(self) -> int:
        if self._folder.exists():
            with FileLock(self._folder / ".lock"):
                self._catch_up()
        return max((steps[-1] for steps in self._steps.values() if steps), default=0)

    def _has(self, tag: str, step: int) -> bool:
        steps = self._steps[tag]
        index = bisect_left(steps, step)
        return index < len(steps) and steps[index] == step

    def _catch_up(self) -> None:
        outdated = sorted(self._folder.glob(f"{_PREFIX}*.rdzv.*"))
        newest = outdated.pop() if outdated else None
        for path in outdated:
            if path.stat().st_size:
                path.write_bytes(b"")  # not removed: a running TensorBoard never gets past a file that is gone
        if newest != self._path:
            self._path, self._known_bytes = newest, 0
            self._steps.clear()
        for step, tag, _ in list(self._records(self._known_bytes)):  # all or none, should the disk fail
            self._steps[tag].append(step)

    def _records(self, offset: int = 0) -> Iterator[_Record]:
        """Reads to the end, and cuts off an event that a crash left unfinished."""
        if self._path is None:
            return
        with self._path.open("r+b") as file:
            file.seek(offset)
            size = self._path.stat().st_size
            while len(head := file.read(HEAD_BYTES)) == HEAD_BYTES:
                length = struct.unpack_from("<Q", head)[0]
                if length == 0 or offset + HEAD_BYTES + length + TAIL_BYTES > size:
                    break
                body = file.read(length + TAIL_BYTES)
                event = event_pb2.Event.FromString(body[:length])
                for value in event.summary.value:
                    yield event.step, value.tag, head + body
                offset = file.tell()
            if offset < size:
                file.truncate(offset)
        self._known_bytes = offset

    def _append(self, path: Path, points: list[Point]) -> None:
        with path.open("ab") as file:
            written = file.write(b"".join(framed(_events(points))))
        self._known_bytes += written
        for tag, step, _, _ in points:
            self._steps[tag].append(step)

    def _replace(self, records: Iterable[_Record], recipe: str) -> None:
        # TensorBoard moves on to the file whose name sorts last, and START makes it forget what it had.
        number = int(self._path.name.split(".")[3]) + 1 if self._path else 0
        path = self._folder / f"{_PREFIX}{max(number, int(time.time())):010d}.rdzv.{recipe}"
        version = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
        start = event_pb2.Event(wall_time=time.time(), step=0, session_log={"status": event_pb2.SessionLog.START})
        with replacing(path) as scratch, scratch.open("wb") as file:
            file.writelines(framed([version.SerializeToString(), start.SerializeToString()]))
            file.writelines(record[2] for record in sorted(records))
        self._catch_up()


def _comes_before(record: _Record, point: Point) -> bool:
    """A run may resume between a step and its evaluation."""
    return (record[0], record[1].startswith("val/")) < (point[1], point[0].startswith("val/"))


def _as_records(points: list[Point]) -> list[_Record]:
    return [(step, tag, frame) for (tag, step, _, _), frame in zip(points, framed(_events(points)), strict=True)]


def _events(points: list[Point]) -> list[bytes]:
    events, event = [], event_pb2.Event()  # filled again for each number, as making one takes far longer
    number = event.summary.value.add()
    for tag, step, value, wall_time in points:
        if isinstance(value, str | dict) or tag == HPARAMS:
            events.append(
                event_pb2.Event(wall_time=wall_time, step=step, summary=_summary(tag, value)).SerializeToString()
            )
        else:
            event.wall_time, event.step, number.tag, number.simple_value = wall_time, step, tag, value
            events.append(event.SerializeToString())
    return events


def _summary(tag: str, value: Value) -> summary_pb2.Summary:
    summary = summary_pb2.Summary()
    if tag == HPARAMS:
        summary = _hparams(str(value))
    elif isinstance(value, str):
        # TensorBoard reads text as Markdown. An indented block stays plain text, whatever it holds.
        block = "".join(f"    {line}\n" for line in value.splitlines())
        tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[block.encode(errors="replace")])
        summary.value.add(tag=tag, tensor=tensor).metadata.plugin_data.plugin_name = "text"
    else:
        summary.value.add(tag=tag, **_rich(value))
    return summary


def _rich(value: Any) -> dict[str, Any]:
    if "histogram" in value:
        edges, counts = value["histogram"]
        bounds = {"min": edges[0], "max": edges[-1], "num": sum(counts)}
        return {"histo": summary_pb2.HistogramProto(**bounds, bucket_limit=edges[1:], bucket=counts)}
    if "wav" in value:
        wav, rate, channels, frames = decode_audio(value)
        sound = {"sample_rate": rate, "num_channels": channels, "length_frames": frames}
        return {"audio": summary_pb2.Summary.Audio(**sound, encoded_audio_string=wav, content_type="audio/wav")}
    png, width, height = decode_image(value)
    return {"image": summary_pb2.Summary.Image(width=width, height=height, encoded_image_string=png)}


def _hparams(text: str) -> summary_pb2.Summary:
    settings = TypeAdapter(dict[str, bool | float | str]).validate_json(text)
    return hparams_pb(
        {plain_name(key): plain_name(value) if isinstance(value, str) else value for key, value in settings.items()}
    )
