"""How the replicas combine their work."""

from dataclasses import dataclass
from typing import Literal, get_args

from rdzv.base.errors import RdzvError

ModeName = Literal["exact", "half", "powersgd", "diloco", "stream"]

_OF_DILOCO = ("mode", "warmup_steps", "every", "outer_lr", "outer_momentum")
_AFFECT_THE_RESULT: dict[ModeName, tuple[str, ...]] = {
    "exact": (),
    "half": ("mode",),
    "powersgd": ("mode", "warmup_steps", "rank"),
    "diloco": _OF_DILOCO,
    "stream": (*_OF_DILOCO, "early_steps", "delay", "bits"),
}
_DEFAULTS = {"warmup_steps": 200, "every": 64}
_DEFAULTS_OF_STREAM = {"warmup_steps": 0, "every": 32}


class _DefaultInt(int):
    """A default that follows the mode, also through `dataclasses.replace`. Its type tells it from a given value."""


@dataclass(frozen=True, kw_only=True)
class Sync:
    """docs/speed.md says what each mode gains and gives up."""

    mode: ModeName = "exact"

    bucket_mb: float = 4
    """Gradients are sent in buckets of about this size, while the last backward pass still runs."""

    warmup_steps: int = _DefaultInt(_DEFAULTS["warmup_steps"])
    """For `powersgd`, `diloco` and `stream`: how many exact steps come first. For `stream` the default is 0."""

    rank: int = 16
    """For `powersgd`: the rank of the approximation that is sent for each matrix."""

    every: int = _DefaultInt(_DEFAULTS["every"])
    """For `diloco` and `stream`: steps between two merges of a weight. For `stream` the default is 32."""

    outer_lr: float = 1.0
    outer_momentum: float = 0.6

    early_steps: int = 200
    """For `stream`: in so many steps at the start, a weight is averaged every 4 steps, with no outer step."""

    delay: int = 1
    """For `stream`: how many steps a worker trains on before it needs what the others have sent."""

    bits: int = 4
    """For `stream`: 4 or 8, for each weight's change."""

    def __post_init__(self) -> None:
        for name, default in (_DEFAULTS_OF_STREAM if self.mode == "stream" else _DEFAULTS).items():
            if isinstance(getattr(self, name), _DefaultInt):
                object.__setattr__(self, name, _DefaultInt(default))
        self._require("mode", self.mode in get_args(ModeName), f"one of {', '.join(get_args(ModeName))}")
        self._require("bucket_mb", 0 < self.bucket_mb < float("inf"), "above 0")
        self._require("warmup_steps", self.warmup_steps >= 0, "0 or more")
        self._require("rank", self.rank >= 1, "1 or more")
        self._require("every", self.every >= 1, "1 or more")
        self._require("outer_lr", 0 < self.outer_lr < float("inf"), "above 0")
        self._require("outer_momentum", 0 <= self.outer_momentum < 1, "from 0 to below 1")
        self._require("delay", isinstance(self.delay, int) and self.delay >= 1, "a whole number, 1 or more")
        self._require("bits", isinstance(self.bits, int) and self.bits in (4, 8), "4 or 8")
        self._require("early_steps", self.early_steps >= 0, "0 or more")
        for name in ("warmup_steps", "every", "early_steps") if self.mode == "stream" else ():
            self._require(name, isinstance(getattr(self, name), int), "a whole number")

    def _require(self, name: str, is_valid: bool, rule: str) -> None:
        if not is_valid:
            raise RdzvError(f"sync.{name}={getattr(self, name)}: it must be {rule}.")


def shaping(sync: Sync) -> dict[str, object]:
    """The settings that affect the result, and so belong to a run's identity. 1.0 and 1 count as the same."""
    values = {name: getattr(sync, name) for name in _AFFECT_THE_RESULT[sync.mode]}
    return {f"sync.{name}": int(v) if isinstance(v, float) and v.is_integer() else v for name, v in values.items()}
