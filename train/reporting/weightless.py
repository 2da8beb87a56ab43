"""A run in which every label is masked would otherwise finish, having learnt nothing."""

import rdzv
from train.preparation.run_setup import RunSetup

MOST_STEPS = 100


class WeightlessSteps:
    def __init__(self, setup: RunSetup) -> None:
        self._most = min(setup.steps, setup.steps_per_epoch or MOST_STEPS, MOST_STEPS)
        self._count = 0
        self._has_had_weight = False

    def check(self, step: rdzv.Step) -> None:
        """After its commit. Only samples with weight give it a loss."""
        self._has_had_weight |= "loss" in step.metrics
        self._count += 1
        if self._count >= self._most and not self._has_had_weight:
            raise rdzv.RdzvError(
                f"No batch had any weight in {self._count} steps, so nothing was trained: the task's batch_weight "
                "gave 0 for each. Check whether all labels are masked, or cut off."
            )
