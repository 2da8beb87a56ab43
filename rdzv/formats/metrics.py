"""What a worker reports."""

import re
import time
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from rdzv.base.console import plain_name
from rdzv.formats.audio import EncodedAudio
from rdzv.formats.histograms import EncodedHistogram
from rdzv.formats.images import EncodedImage

HPARAMS = "_hparams_/session_start_info"  # TensorBoard's own tag; our point holds the settings as JSON
MOST_IN_A_BATCH = 10_000  # of points, and of lines

Tag = Annotated[str, AfterValidator(plain_name)]
Value = float | str | EncodedImage | EncodedHistogram | EncodedAudio
Point = tuple[Tag, Annotated[int, Field(ge=0, lt=2**63)], Value, float]  # tag, step, value, wall time


class Batch(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    worker: str
    # Stands for what a resume may change, such as the run's length. After such a change, steps come out anew.
    recipe: Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")]
    is_leftover: bool = False  # from an earlier process, so its recipe may be out of date
    reached: int = 0  # the worker's step as it sends this, which may be far past these points
    points: list[Point] = Field(default=[], max_length=MOST_IN_A_BATCH)
    lines: list[str] = Field(default=[], max_length=MOST_IN_A_BATCH)


def local_clock() -> float:
    """Seconds since 1970 by this machine's wall clock, with its time zone counted in."""
    return time.time() + time.localtime().tm_gmtoff


def stamped(line: str, clock: float) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime(clock))} {line}"


def log_name(worker: str) -> str:
    """The worker pc/2 is pc@2, as pc-2 may be another machine."""
    return re.sub(r"[^\w@-]", "-", worker.replace("/", "@"))[:80]
