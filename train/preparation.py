"""What any loop needs before it has a model: the device, the task, the data and the run's length."""

import math
from typing import Any

import rdzv
from train.config import Config
from train.devices import Hardware
from train.identity import replica_settings
from train.targets import build
from train.task import CheckedTask

FEWEST_STEPS_BETWEEN_EVALUATIONS = 100  # unless trainer.eval_every says otherwise


class Preparation:
    def __init__(self, config: Config) -> None:
        trainer = config.trainer
        self.config = config
        self.hardware = Hardware.choose(trainer)

        rdzv.reseed(config.seed, "task")
        self.task = CheckedTask(build("task", config.task))
        training, validation = self._data = self.task.build_data()
        self.order = rdzv.Order(len(training), trainer.global_batch, trainer.micro_batch, config.seed)
        self.loader = self._loader(training, self.order)
        self.loaders = [self.loader]
        if validation is not None:
            # An evaluation is one batch of every validation sample, so none is padded or dropped.
            whole = rdzv.Order(len(validation), len(validation), trainer.micro_batch, config.seed, shuffle=False)
            self.validation_loader = self._loader(validation, whole)
            self.loaders.append(self.validation_loader)
        self.steps = trainer.steps or math.ceil(trainer.epochs * self.order.steps_per_epoch)

    def settings_for(self, first_weights: str | None) -> rdzv.Settings:
        """`first_weights`: the hash of those that `trainer.init_from` names."""
        epoch = self.order.steps_per_epoch
        by_epochs = epoch * math.ceil(FEWEST_STEPS_BETWEEN_EVALUATIONS / epoch)
        return replica_settings(
            self.config,
            self.task,
            self._data,
            steps=self.steps,
            evaluate_every=self.config.trainer.eval_every or by_epochs,
            loss_scaling=self.hardware.precision == "fp16",
            first_weights=first_weights,
        )

    def _loader(self, dataset: Any, order: rdzv.Order) -> rdzv.Loader:
        return rdzv.Loader(
            dataset,
            order,
            collate=self.task.collate,
            batch_weight=self.task.batch_weight,
            device=self.hardware.device,
            float_dtype=self.hardware.float_dtype,
            workers=self.hardware.loader_workers,
        )
