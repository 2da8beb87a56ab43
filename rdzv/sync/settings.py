"""How the replicas combine their work."""

from dataclasses import dataclass
from typing import Literal, get_args

from rdzv.base.errors import RdzvError

ModeName = Literal["exact", "half", "powersgd", "diloco"]

_SHAPING: dict[ModeName, tuple[str, ...]] = {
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
    """Gradients leave in buckets of about this size, while the last backward pass still runs."""

    warmup_steps: int = 200
    """For `powersgd` and `diloco`: exact steps first."""

    rank: int = 16
    """For `powersgd`: how many directions of each matrix travel in a step."""

    every: int = 64
    """For `diloco`: steps between two merges of the weights."""

    outer_lr: float = 1.0
    outer_momentum: float = 0.6

    def __post_init__(self) -> None:
        rules = {
            "mode": (self.mode in get_args(ModeName), f"one of {', '.join(get_args(ModeName))}"),
            "bucket_mb": (0 < self.bucket_mb < float("inf"), "above 0"),
            "warmup_steps": (self.warmup_steps >= 0, "0 or more"),
            "rank": (self.rank >= 1, "1 or more"),
            "every": (self.every >= 1, "1 or more"),
            "outer_lr": (0 < self.outer_lr < float("inf"), "above 0"),
            "outer_momentum": (0 <= self.outer_momentum < 1, "from 0 to below 1"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise RdzvError(f"sync.{name}={getattr(self, name)}: it must be {rule}.")


def shaping(sync: Sync) -> dict[str, object]:
    """The settings that shape the result."""
    values = {name: getattr(sync, name) for name in _SHAPING[sync.mode]}
    return {f"sync.{name}": int(v) if isinstance(v, float) and v.is_integer() else v for name, v in values.items()}
