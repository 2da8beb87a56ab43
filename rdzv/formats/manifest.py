"""The manifest: what a checkpoint is, and the hashes that prove it whole. docs/checkpoints.md has the format."""

import hashlib
import json
from enum import IntFlag
from math import isfinite, nan
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from rdzv.base.errors import RdzvError
from rdzv.base.files import sha256_of
from rdzv.base.identity import Identity, digest
from rdzv.base.paths import is_portable
from rdzv.formats.tensor_file import Pieces

# A manifest has the lowest format that can say what it holds.
WHOLE_FORMAT, PART_FORMAT, SHARING_FORMAT, MONITOR_FORMAT, SCRIPT_FORMAT = 1, 2, 3, 4, 5
FORMAT_VERSION = SCRIPT_FORMAT  # the newest that can be read
MANIFEST = "manifest.json"
MODEL = "model"  # the name of the model in the state, and so the start of its tensors' paths
MODEL_FILE, STATE_FILE = "model.safetensors", "state.safetensors"
FILE_PATTERN = r"(?:model|state|[0-9a-f]{64})\.safetensors"


class Damaged(Exception):
    """A checkpoint is not what its manifest says."""


class Monitor(BaseModel, frozen=True):
    """The metric that chooses the best checkpoint."""

    metric: str = "loss"
    mode: Literal["min", "max"] = "min"

    def as_loss(self, validation: dict[str, float]) -> float:
        """Lower is better."""
        value = validation.get(self.metric, nan)
        return value if self.mode == "min" else -value


class Request(IntFlag):
    """What one worker may ask of all, between two steps. Checkpoints hold these values."""

    NONE = 0
    STOP = 1
    EVALUATE = 2
    END_EPOCH = 4
    SAVE = 8
    LOG = 16


class Position(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """How far a run has come."""

    step: int = Field(default=0, ge=0)  # the number of steps done
    validation: dict[str, float] | None = None  # None until the evaluation after that step is done
    monitor: Monitor = Monitor()
    best_loss: float | None = None  # the lowest `monitor.as_loss` so far
    evaluations_since_best: int = Field(default=0, ge=0)
    bad_samples: tuple[str, ...] = ()  # the names of those that the run has skipped
    requests: int = Field(default=0, ge=0)  # each `Request` that all have heard since that step

    @property
    def has_stopped(self) -> bool:
        """On request, and after a last evaluation."""
        return self.validation is not None and bool(self.requests & Request.STOP)

    @property
    def order(self) -> tuple[int, int]:
        return self.step, (self.validation is not None) + self.has_stopped

    @property
    def is_best(self) -> bool:
        if self.validation is None or self.evaluations_since_best:
            return False
        return self.monitor.as_loss(self.validation) == self.best_loss

    def after_step(self) -> "Position":
        return self.model_copy(update={"step": self.step + 1, "validation": None, "requests": 0})

    def after_evaluation(self, validation: dict[str, float], monitor: Monitor) -> "Position":
        """With another monitor than before, the search for the best starts anew."""
        best, since = (self.best_loss, self.evaluations_since_best) if monitor == self.monitor else (None, 0)
        loss = monitor.as_loss(validation)
        best, since = (loss, 0) if isfinite(loss) and (best is None or loss < best) else (best, since + 1)
        changes = {"validation": validation, "monitor": monitor, "best_loss": best, "evaluations_since_best": since}
        return self.model_copy(update=changes)

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.validation is not None and self.evaluations_since_best >= patience


class File(BaseModel, frozen=True):
    size: int = Field(ge=0)
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Unchanged(File, frozen=True):
    """The file of a tensor that several checkpoints share."""

    checksum: str | None = None  # of the tensor; one that was joined from shards has none


def lone_name(file: File) -> str:
    return f"{file.sha256}.safetensors"


def describe_files(folder: Path) -> dict[str, File]:
    paths = {name: folder / name for name in (MODEL_FILE, STATE_FILE)}
    return {name: File(size=path.stat().st_size, sha256=sha256_of(path)) for name, path in paths.items()}


def describe_pieces(pieces: Pieces) -> File:
    sha256 = hashlib.sha256()
    for piece in pieces:
        sha256.update(piece)
    return File(size=sum(map(len, pieces)), sha256=sha256.hexdigest())


class Part(BaseModel, frozen=True):
    """Which worker's part of a sharded checkpoint this is. Only the parts of one team fit together."""

    team: Annotated[str, Field(pattern=r"^[0-9a-f]{1,32}$")]
    rank: int = Field(ge=0, lt=1024)
    size: int = Field(ge=1, le=1024)


class Manifest(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    position: Position
    identity: Identity
    files: dict[str, File]
    part: Part | None = None
    unchanged: dict[str, Unchanged] = {}  # by the tensor's path
    reloaded: dict[str, str] = {}  # by path, the checksums of the tensors that are not stored
    kept: str = ""  # the name of a script's own file or folder; it has no `files`, and `unchanged` is by file path

    @model_validator(mode="after")
    def _lists_every_file(self) -> Self:
        if self.files.keys() != (set() if self.kept else {MODEL_FILE, STATE_FILE}):
            raise ValueError("a file is not listed")
        if self.kept and not all(map(is_portable, [self.kept, *self.unchanged])):
            raise ValueError("a path leaves its folder")
        return self

    @property
    def name(self) -> str:
        step, stage = self.position.order
        return f"step-{step:08d}{('', '-evaluated', '-stopped')[stage]}"

    @property
    def lone_files(self) -> dict[str, File]:
        """Those of the unchanged tensors, by file name."""
        return {lone_name(file): file for file in self.unchanged.values()}

    @property
    def all_files(self) -> dict[str, File]:
        return self.lone_files | self.files

    @property
    def steps(self) -> int | None:
        """The number of steps that the run was set to when this was saved."""
        steps = self.identity.adjustable.get("steps", "")
        return int(steps) if steps.isdecimal() else None

    @property
    def has_stopped_early(self) -> bool:
        patience = self.identity.adjustable.get("patience", "")
        is_out_of_patience = self.position.is_out_of_patience(int(patience) if patience.isdecimal() else None)
        return is_out_of_patience or self.position.has_stopped

    def to_text(self) -> str:
        optional = "part", "unchanged", "reloaded", "kept"
        content = self.model_dump(exclude={key for key in optional if not getattr(self, key)})
        version = SHARING_FORMAT if self.unchanged or self.reloaded else PART_FORMAT if self.part else WHOLE_FORMAT
        position = content["position"]
        for key in ("monitor", "evaluations_since_best", "bad_samples", "requests"):
            if getattr(self.position, key) == Position.model_fields[key].default:
                del position[key]
        if "monitor" in position or "bad_samples" in position:  # an earlier rdzv can do without the count
            version = MONITOR_FORMAT
        if "requests" in position or self.kept:
            version = SCRIPT_FORMAT
        return json.dumps({"format_version": version, "checksum": digest(content, 64), **content}, indent=1)

    @staticmethod
    def from_text(text: str | bytes) -> "Manifest":
        try:
            content = json.loads(text)
            version, checksum = content.pop("format_version"), content.pop("checksum")
            if version > FORMAT_VERSION:
                raise RdzvError(
                    f"This checkpoint has format {version}, and this rdzv reads up to {FORMAT_VERSION}. "
                    "Update rdzv on this machine."
                )
            if checksum != digest(content, 64):
                raise Damaged("its manifest was altered")
            return Manifest.model_validate(content)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise Damaged("its manifest is unreadable") from error
