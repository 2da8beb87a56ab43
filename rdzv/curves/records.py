"""What a worker reports."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field

from rdzv.console import plain_name

MOST_IN_A_BATCH = 10_000  # of points, and of lines

Tag = Annotated[str, AfterValidator(plain_name)]
Point = tuple[Tag, Annotated[int, Field(ge=0, lt=2**63)], float | str, float]  # tag, step, value, wall time


class Batch(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    worker: str
    # Stands for what a resume may change, such as the run's length. After such a change, steps come out anew.
    recipe: Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")]
    is_leftover: bool = False  # from an earlier process, so its recipe may be out of date
    points: list[Point] = Field(default=[], max_length=MOST_IN_A_BATCH)
    lines: list[str] = Field(default=[], max_length=MOST_IN_A_BATCH)
