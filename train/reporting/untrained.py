"""Mistakes with which a run would finish in silence, having left something untrained."""

from torch import nn

import rdzv
from train.preparation.run_setup import RunSetup

MOST_WEIGHTLESS_STEPS = 100


class UntrainedWatch:
    """It looks only until a step has had some weight."""

    def __init__(self, setup: RunSetup) -> None:
        self._task = setup.task.task
        self._most_steps = min(setup.steps, setup.steps_per_epoch or setup.steps, MOST_WEIGHTLESS_STEPS)
        self._steps = 0
        self._is_done = False

    def check(self, step: rdzv.Step, model: nn.Module) -> None:
        """After the step's commit."""
        if self._is_done:
            return
        self._steps += 1
        if "loss" in step.metrics:  # only samples with weight give one
            self._is_done = True
            self._warn_of_parameters_outside(model)
        elif self._steps >= self._most_steps:
            raise rdzv.RdzvError(
                f"No batch had any weight in {self._steps} steps, so nothing was trained: the task's batch_weight "
                "gave 0 for each. Check whether all labels are masked, or cut off."
            )

    def _warn_of_parameters_outside(self, model: nn.Module) -> None:
        inside = set(model.parameters())
        for name, value in getattr(self._task, "__dict__", {}).items():
            held = value.parameters() if isinstance(value, nn.Module) else [value]
            if any(isinstance(each, nn.Parameter) and each.grad is not None and each not in inside for each in held):
                rdzv.say(
                    f"Warning: {type(self._task).__name__}.{name} gets gradients, but only the model is trained and "
                    "saved. Make it a part of the model, or freeze it."
                )
