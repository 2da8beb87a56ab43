"""What a run needs before it has a model: the device, the task, the data and the run's length."""

import math
from typing import Any

import rdzv
from train.config import Config
from train.hardware.devices import Hardware
from train.targets import build
from train.task import CheckedTask

FEWEST_STEPS_BETWEEN_EVALUATIONS = 100  # unless trainer.eval_every says otherwise


class RunSetup:
    def __init__(self, config: Config) -> None:
        trainer = config.trainer
        self.config = config
        self.hardware = Hardware.choose(trainer)

        rdzv.reseed(config.seed, "task")
        self.task = CheckedTask(build("task", config.task))
        training, validation = self.task.build_data()
        self.datasets = [training] if validation is None else [training, validation]
        lengths = self.task.sample_lengths(training)
        self.order = rdzv.Order(len(training), trainer.global_batch, trainer.micro_batch, config.seed, lengths=lengths)
        self.steps = trainer.steps or math.ceil(trainer.epochs * self.order.steps_per_epoch)

        self.loader = self._loader(training, self.order)
        self.validation_loader: rdzv.Loader | None = None
        if validation is not None:
            # An evaluation is one batch of every validation sample, so none is padded or dropped.
            lengths = self.task.sample_lengths(validation)
            whole = rdzv.Order.for_validation(len(validation), trainer.micro_batch, config.seed, lengths=lengths)
            self.validation_loader = self._loader(validation, whole)

    @property
    def evaluate_every(self) -> int | None:
        if self.validation_loader is None:
            return None
        epoch = self.order.steps_per_epoch
        return self.config.trainer.eval_every or epoch * math.ceil(FEWEST_STEPS_BETWEEN_EVALUATIONS / epoch)

    @property
    def state(self) -> dict[str, rdzv.Stateful]:
        """What the data adds to a checkpoint."""
        return {}

    def start_loaders(self) -> None:
        self.loader.start()
        if self.validation_loader:
            self.validation_loader.start()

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
