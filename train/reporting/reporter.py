"""What a loop reports, for a neural network and for trees alike. rdzv logs each step's metrics itself."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any, Self

from omegaconf import OmegaConf

import rdzv
from train.config import RunConfig
from train.reporting.progress import Progress


class Reporter:
    def __init__(
        self, worker: rdzv.Replica | rdzv.Team, config: RunConfig, steps: int, *, logs_speed: bool = True
    ) -> None:
        self._worker = worker
        self._config = config
        self._steps = steps
        self._logs_speed = logs_speed
        self._config_is_due = False
        self._failed_hooks: set[str] = set()
        self._progress = Progress(steps)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def log(self, tag: str, value: float | str) -> None:
        self._worker.log(tag, value)

    def log_all(self, values: Mapping[str, Any]) -> None:
        """Whatever `Replica.log` takes, by its tags."""
        for tag, value in values.items():
            self._worker.log(tag, value)

    def log_from(self, hook: Callable[[Any], Mapping[str, Any]], argument: Any) -> None:
        """Log what a task's `report` or `summarize` returns. If that fails, the training goes on."""
        name = getattr(hook, "__name__", "report")
        try:
            values = hook(argument)
        except rdzv.RdzvError:
            raise
        except Exception as error:
            details = repr(error) if name in self._failed_hooks else traceback.format_exc().rstrip()
            self._failed_hooks.add(name)
            rdzv.say(f"Warning: the task's {name} failed. The training goes on.\n{details}")
            return
        if isinstance(values, Mapping):
            self.log_all(values)
        elif values is not None:
            rdzv.say(f"Warning: the task's {name} must return {{tag: value}}, but gave a {type(values).__name__}.")

    def run_started(self, description: str) -> None:
        rdzv.say(f"Run {self._worker.run}: {description}")

    def loop_started(self) -> None:
        """The settings go to TensorBoard with the first step that follows."""
        self._config_is_due = True

    def step_done(self, step: rdzv.Step, samples: int, seconds: float) -> None:
        self._progress.advance(step, samples, seconds, self._worker)
        if self._logs_speed:
            self.log("train/samples_per_second", self._progress.samples_per_second)
        if self._config_is_due:
            self.log("config", OmegaConf.to_yaml(self._config.model_dump()))
            self._config_is_due = False

    def evaluation_done(self, step: rdzv.Step) -> None:
        rdzv.say(f"step {step.number}/{self._steps}  {describe(step.metrics)}")

    def run_ended(self) -> None:
        if self._worker.validation:
            rdzv.say(f"Result: {describe(self._worker.validation)}")


def describe(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"val/{name} {value:.4f}" for name, value in metrics.items())
