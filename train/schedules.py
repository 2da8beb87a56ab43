"""Learning-rate schedules: a factor from the step and the run's length, so there is no state to go stale."""

import math
from dataclasses import dataclass

from train.targets import require_count, require_fraction


@dataclass(frozen=True)
class Constant:
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        require_count("schedule.warmup_steps", self.warmup_steps, least=0)

    def __call__(self, step: int, steps: int) -> float:
        """The factor for `step`, which counts from 1, in a run of `steps`."""
        return min(1.0, step / max(1, self.warmup_steps))


@dataclass(frozen=True)
class Cosine(Constant):
    final_factor: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction("schedule.final_factor", self.final_factor)

    def __call__(self, step: int, steps: int) -> float:
        if step <= self.warmup_steps:
            return super().__call__(step, steps)
        done = (step - 1 - self.warmup_steps) / (steps - self.warmup_steps)
        return self.final_factor + (1 - self.final_factor) * (1 + math.cos(math.pi * done)) / 2
