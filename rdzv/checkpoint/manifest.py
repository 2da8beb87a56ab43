"""The manifest: what a checkpoint is, and the hashes that prove it whole. docs/checkpoints.md has the format."""

import json
from math import isfinite
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, Field, field_validator

from rdzv.errors import RdzvError
from rdzv.identity import Identity, digest

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
FileName = Literal["model.safetensors", "state.safetensors"]
MODEL_FILE: FileName = "model.safetensors"
STATE_FILE: FileName = "state.safetensors"


class Damaged(Exception):
    """A checkpoint is not what its manifest says."""


class Position(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """How far a run has come."""

    step: int = Field(default=0, ge=0)  # the number of steps done
    validation: dict[str, float] | None = None  # once the evaluation after that step is done
    best_loss: float | None = None  # the lowest validation loss so far

    @property
    def order(self) -> tuple[int, bool]:
        return self.step, self.validation is not None

    @property
    def is_best(self) -> bool:
        return self.best_loss is not None and (self.validation or {}).get("loss") == self.best_loss

    def after(self, validation: dict[str, float] | None) -> "Position":
        """The position after one more step or, given its metrics, after an evaluation."""
        if validation is None:
            return Position(step=self.step + 1, best_loss=self.best_loss)
        losses = [loss for loss in (self.best_loss, validation.get("loss")) if loss is not None and isfinite(loss)]
        return Position(step=self.step, validation=validation, best_loss=min(losses, default=None))


class File(BaseModel, frozen=True):
    size: int = Field(ge=0)
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Manifest(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    position: Position
    identity: Identity
    files: dict[FileName, File]

    @field_validator("files")
    @classmethod
    def _lists_every_file(cls, files: dict[FileName, File]) -> dict[FileName, File]:
        if files.keys() != set(get_args(FileName)):
            raise ValueError("a file is not listed")
        return files

    @property
    def name(self) -> str:
        return f"step-{self.position.step:08d}" + ("" if self.position.validation is None else "-evaluated")

    def to_text(self) -> str:
        content = self.model_dump()
        return json.dumps({"format_version": FORMAT_VERSION, "checksum": digest(content, 64), **content}, indent=1)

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
