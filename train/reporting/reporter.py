"""What a loop reports, for a neural network and for trees alike. rdzv logs each step's metrics itself."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from omegaconf import OmegaConf

import rdzv
from train.config import RunConfig
from train.reporting.hook_guard import HookGuard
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
        self._report_guard = HookGuard("report")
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

    def log_report(self, report: Callable[[Any], Mapping[str, Any]], model: Any) -> None:
        self.log_all(self._report_guard.call(report, model))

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
