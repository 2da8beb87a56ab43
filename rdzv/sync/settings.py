"""How the replicas combine their work."""

from dataclasses import dataclass
from typing import Literal, get_args

from rdzv.base.errors import RdzvError

ModeName = Literal["exact", "half", "powersgd", "diloco"]

_AFFECT_THE_RESULT: dict[ModeName, tuple[str, ...]] = {
    "exact": (),
    "half": ("mode",),
    "powersgd": ("mode", "warmup_steps", "rank"),
    "diloco": ("mode", "warmup_steps", "every", "outer_lr", "outer_momentum"),
}


@dataclass(frozen=True, kw_only=True)
class Sync:
    """docs/speed.md says what each mode gains and gives up."""

    mode: ModeName = "exact"

    bucket_mb: float = 4
    """Gradients are sent in buckets of about this size, while the last backward pass still runs."""

    warmup_steps: int = 200
    """For `powersgd` and `diloco`: how many exact steps come first."""

    rank: int = 16
    """For `powersgd`: the rank of the approximation that is sent for each matrix."""

    every: int = 64
    """For `diloco`: steps between two merges of the weights."""

    outer_lr: float = 1.0
    outer_momentum: float = 0.6

    def __post_init__(self) -> None:
        self._require("mode", self.mode in get_args(ModeName), f"one of {', '.join(get_args(ModeName))}")
        self._require("bucket_mb", 0 < self.bucket_mb < float("inf"), "above 0")
        self._require("warmup_steps", self.warmup_steps >= 0, "0 or more")
        self._require("rank", self.rank >= 1, "1 or more")
        self._require("every", self.every >= 1, "1 or more")
        self._require("outer_lr", 0 < self.outer_lr < float("inf"), "above 0")
        self._require("outer_momentum", 0 <= self.outer_momentum < 1, "from 0 to below 1")

    def _require(self, name: str, is_valid: bool, rule: str) -> None:
        if not is_valid:
            raise RdzvError(f"sync.{name}={getattr(self, name)}: it must be {rule}.")


def shaping(sync: Sync) -> dict[str, object]:
    """The settings that affect the result, and so belong to a run's identity. 1.0 and 1 count as the same."""
    values = {name: getattr(sync, name) for name in _AFFECT_THE_RESULT[sync.mode]}
    return {f"sync.{name}": int(v) if isinstance(v, float) and v.is_integer() else v for name, v in values.items()}
