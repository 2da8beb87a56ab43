"""`parallel=data`: every worker holds the whole model, and takes a share of each batch."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import rdzv
from train.identity.settings import run_settings
from train.optimizers.updater import Updater
from train.parallel.strategy import LocalModel, Strategy
from train.preparation.run_setup import RunSetup
from train.preparation.weights import load_weights, read_weights

MOST_CONSTANT_LOSSES = 20  # before the first that has a gradient


class DataParallel(Strategy):
    is_sharded = False

    def __init__(self, setup: RunSetup) -> None:
        super().__init__(setup)
        config = setup.config
        self.task.use_hardware(self.hardware)
        torch.manual_seed(config.seed)  # the first weights are those that a plain script would get
        self.whole_model = self.hardware.place(self.task.build_model())
        reloaded = list(self.task.reloaded_weights(self.whole_model))
        first_weights = None
        if source := config.trainer.init_from:
            weights, first_weights = read_weights(source, config.output_dir)
            load_weights(self.whole_model, weights, source, reloaded)
        self._constant_losses: int | None = 0
        self._updater = Updater(setup, self.whole_model)
        settings = run_settings(setup, first_weights, also_fixed=self._updater.schedule.fixed_settings)
        self._settings = replace(settings, reloaded_weights=reloaded)

    def make_worker(self) -> rdzv.Replica:
        state = {"model": self.whole_model, **self._updater.state, **self.setup.state}
        self._replica = rdzv.Replica(state, self._settings)
        return self._replica

    def work(self, train: Callable[[LocalModel], None]) -> None:
        train(LocalModel(self.whole_model, self._updater, self._replica.steps))

    def backward(self, step: rdzv.Step, loss: Tensor, weight: float, metrics: dict[str, Tensor], *, last: bool) -> None:
        """A task may give a constant loss for a batch with nothing to learn from, but not for every batch."""
        if loss.requires_grad:
            self._constant_losses = None
        elif weight and self._constant_losses is not None:
            self._constant_losses += 1
            if self._constant_losses >= MOST_CONSTANT_LOSSES:
                raise rdzv.RdzvError("The task's loss has no gradient. Look for a detach, an item or a no_grad in it.")
        step.backward(loss if loss.requires_grad else (loss + 0.0).requires_grad_(), weight, metrics, last=last)
