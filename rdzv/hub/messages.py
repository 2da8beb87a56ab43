"""What the hub and its clients say to each other, besides batches of metrics."""

from typing import Literal

from pydantic import BaseModel, Field

from rdzv.checkpoint.manifest import FileName

CHUNK_BYTES = 4 << 20


class Newest(BaseModel):
    manifest: str | None
    damage: list[str]


class Offer(BaseModel):
    manifest: str
    sender: str
    keep: int = Field(ge=1)


class Answer(BaseModel):
    state: Literal["done", "busy", "send"]  # busy: another node is sending
    received: dict[FileName, int] = {}
