"""Each step's learning rates: a base rate for each group, times a factor.

A schedule like those of train/schedules.py gives the factor, and the base rates stay. A scheduler of torch moves the
base rates, and the factor is only its warm-up.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

import rdzv
from train.config import Target
from train.preparation.run_setup import RunSetup
from train.schedules import Constant
from train.targets import build, find, require

LAST_STEPS = ("total_steps", "num_training_steps")  # past these, a scheduler fails, or its rate is 0
LENGTHS = (*LAST_STEPS, "T_max")


class Schedule:
    def __init__(self, setup: RunSetup, optimizer: Optimizer) -> None:
        self._setup = setup
        self._optimizer = optimizer
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        self._steps_done = self._steps_at_rate_zero = 0
        self._factor: Callable[[int, int], float]
        self.scheduler: LRScheduler | None = None
        self.fixed_settings: dict[str, Any] = {}
        """What the schedule depends on, besides its own keys."""

        target = dict(setup.config.schedule)
        if _takes_optimizer(target):
            has_own_warmup = "warmup_steps" in _arguments(target)
            self._factor = Constant(0 if has_own_warmup else target.pop("warmup_steps", 0))
            self.scheduler = self._build_scheduler(target, setup.steps)
        else:
            self._factor = build("schedule", target)
            wanted = "it must take an optimizer, or give a function of (step, steps)"
            require(callable(self._factor), "schedule._target_", target["_target_"], wanted)
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self._follow_monitor(self.scheduler, has_own_mode="mode" in target)

    def state_dict(self) -> dict[str, Any]:
        """The base rates are in the optimizer's state."""
        assert self.scheduler
        return {"steps_done": self._steps_done, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        assert self.scheduler
        self._steps_done = state["steps_done"]
        self.scheduler.load_state_dict(state["scheduler"])

    @contextmanager
    def rates_of(self, step: int) -> Iterator[list[float]]:
        """The optimizer has these rates meanwhile. Afterwards, the schedule has moved on."""
        groups, factor = self._optimizer.param_groups, self._factor(step, self._setup.steps)
        base_rates = [group["lr"] for group in groups] if self.scheduler else self._peak_rates
        for group, rate in zip(groups, base_rates, strict=True):
            group["lr"] = rate * factor
        yield [float(group["lr"]) for group in groups]
        self._steps_done = step
        if self.scheduler:
            self._steps_at_rate_zero = 0 if any(base_rates) else self._steps_at_rate_zero + 1
            if self._steps_at_rate_zero == 3:
                rdzv.say(f"Warning: by step {step}, the schedule holds the learning rate at 0. Check its length.")
            for group, rate in zip(groups, base_rates, strict=True):
                group["lr"] = rate
            if not isinstance(self.scheduler, ReduceLROnPlateau):
                self.scheduler.step()

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        every, monitor = self._setup.evaluate_every, self._setup.config.trainer.monitor
        # An evaluation out of turn is a run's last. Were it to count, an extended run would differ from a longer one.
        if isinstance(self.scheduler, ReduceLROnPlateau) and every and self._steps_done % every == 0:
            name, known = monitor.removeprefix("val/"), ", ".join(f"val/{each}" for each in metrics)
            require(name in metrics, "trainer.monitor", monitor, f"the evaluation gives only {known}")
            self.scheduler.step(metrics[name])

    def _build_scheduler(self, target: Target, steps: int) -> LRScheduler:
        """For a stretch of so many steps."""
        name, arguments = target["_target_"], _arguments(target)
        own, given = dict(target), dict[str, Any]()
        if isinstance(parts := target.get("schedulers"), list):
            del own["schedulers"]
            lengths = _lengths_of_parts(len(parts), target.get("milestones"), steps)
            for part in parts:
                is_scheduler = isinstance(part, dict) and _takes_optimizer(part)
                require(is_scheduler, "schedule.schedulers", part, "each needs the `_target_` of a torch scheduler")
            given["schedulers"] = list(map(self._build_scheduler, parts, lengths))
        for key in LENGTHS:
            if key in arguments and target.get(key) is None and "epochs" not in target:
                own[key], self.fixed_settings["the schedule's length in steps"] = steps, self._setup.steps
        if "max_lr" in arguments and "max_lr" not in target and arguments["max_lr"].default is inspect.Parameter.empty:
            own["max_lr"] = self._peak_rates
        try:
            if "optimizer" in arguments:
                scheduler = build("schedule", own, optimizer=self._optimizer, **given)
            else:
                scheduler = build("schedule", own, self._optimizer, **given)
        except (ValueError, TypeError, KeyError, ArithmeticError) as error:  # how torch's schedulers refuse a value
            raise rdzv.RdzvError(f"The schedule {name} refuses its settings: {error}") from error
        require(isinstance(scheduler, LRScheduler), "schedule._target_", name, "it must give a torch LRScheduler")
        for key in LAST_STEPS:
            if isinstance(last := getattr(scheduler, key, own.get(key)), int) and last < steps:
                raise rdzv.RdzvError(
                    f"The schedule ends after {last} steps ({key}), but must last for {steps}. Leave {key} out, "
                    "and it follows the run's length. To train a finished run further, use trainer.continue_from."
                )
        return scheduler  # type: ignore[no-any-return]

    def _follow_monitor(self, scheduler: ReduceLROnPlateau, has_own_mode: bool) -> None:
        trainer, every = self._setup.config.trainer, self._setup.evaluate_every
        if every is None:
            raise rdzv.RdzvError(
                "ReduceLROnPlateau needs validation data, and this task has none. Use another schedule."
            )
        self.fixed_settings |= {"trainer.monitor": trainer.monitor.removeprefix("val/"), "trainer.eval_every": every}
        if not has_own_mode:
            worst = math.inf if trainer.monitor_mode == "min" else -math.inf
            scheduler.load_state_dict({"mode": trainer.monitor_mode, "best": worst})
            self.fixed_settings["trainer.monitor_mode"] = trainer.monitor_mode


def _arguments(target: Target) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(find("schedule", target)).parameters


def _takes_optimizer(target: Target) -> bool:
    factory = find("schedule", target)
    is_scheduler = isinstance(factory, type) and issubclass(factory, LRScheduler)
    return is_scheduler or ("optimizer" in _arguments(target) and "optimizer" not in target)


def _lengths_of_parts(parts: int, milestones: Any, steps: int) -> list[int]:
    """With milestones, the parts follow each other. Without, all work at once."""
    if milestones is None:
        return [steps] * parts
    fits = isinstance(milestones, list) and len(milestones) == parts - 1 and all(type(n) is int for n in milestones)
    require(
        fits, "schedule.milestones", milestones, "it must list the step after which each scheduler but the last ends"
    )
    return [max(1, end - start) for start, end in pairwise([0, *milestones, steps])]
