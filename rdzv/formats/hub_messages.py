"""What the hub and its clients say to each other, besides batches of metrics."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from rdzv.formats.crash import Crash
from rdzv.formats.manifest import File

CHUNK_BYTES = 4 << 20
MOST_UNPAIRED_BYTES = 4096  # in a message to or from a machine that is not paired

_Proof = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Application(BaseModel):
    public_key: str
    proof: _Proof


class Grant(BaseModel):
    certificate: str
    proof: _Proof


class HubInfo(BaseModel):
    healthy: bool = True
    name: str  # the coordinator's host name
    machine: str
    seen_as: str  # the address that the request came from
    clock: float
    free_bytes: int
    versions: dict[str, str]


class StoredRun(BaseModel, ser_json_inf_nan="constants"):
    name: str
    checkpoint: int | None  # the newest one's step
    reached: int = 0  # the step that its nodes last reported, since the hub started
    steps: int | None
    validation: dict[str, float] | None
    size_bytes: int
    has_stopped_early: bool = False
    crash: Crash | None = None

    @property
    def is_finished(self) -> bool:
        return self.has_stopped_early or (self.steps is not None and (self.checkpoint or 0) >= self.steps)


class Newest(BaseModel):
    manifest: str | None
    damage: list[str]


class Offer(BaseModel):
    manifest: str = Field(max_length=12 << 20)
    sender: str = Field(max_length=64)
    keep: int = Field(ge=1)


class Answer(BaseModel):
    state: Literal["done", "busy", "send"]  # busy: another node is sending
    received: dict[str, int] = {}  # how many bytes have arrived of each file that is still wanted


MOST_SHARED_FILES = 200_000
RUNS: TypeAdapter[list[StoredRun]] = TypeAdapter(list[StoredRun])
MANIFESTS: TypeAdapter[list[str]] = TypeAdapter(list[str])
SIZES: TypeAdapter[dict[str, int]] = TypeAdapter(dict[str, int])
LISTING: TypeAdapter[dict[str, File]] = TypeAdapter(dict[str, File])  # by path, with the shared name as its first part
