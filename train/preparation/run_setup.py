"""What a run needs before it has a model: the device, the task, the data and the run's length."""

import math
import re
from collections.abc import Iterable
from operator import length_hint
from typing import Any

import psutil

import rdzv
from train.config import Config, TrainerConfig
from train.hardware.devices import Hardware
from train.targets import build, require
from train.task import CheckedTask, Hooks, is_stream

AnyLoader = rdzv.Loader | rdzv.StreamLoader

HIGHER_IS_BETTER = re.compile("acc|f1|auc|auroc|iou|dice|precision|recall|bleu|rouge|psnr|ssim|r2", re.IGNORECASE)
MOST_STREAMED_FOR_VALIDATION = 1_000_000
FEWEST_STEPS_BETWEEN_EVALUATIONS = 100  # unless trainer.eval_every says otherwise


class RunSetup:
    def __init__(self, config: Config) -> None:
        trainer = config.trainer
        self.config = config
        self.hardware = Hardware.choose(trainer)

        rdzv.reseed(config.seed, "task")
        self.task = CheckedTask(build("task", config.task))
        training, validation = self.task.build_data()
        batch = trainer.global_batch
        self._micro_batch = batch if trainer.micro_batch == "auto" else trainer.micro_batch
        self.epoch_samples = length_hint(training) or None
        self.steps_per_epoch = math.ceil(self.epoch_samples / batch) if self.epoch_samples else None
        require(bool(trainer.steps or self.steps_per_epoch), "trainer.steps", "null", "a stream has no epochs to count")
        self.steps = trainer.steps or math.ceil(trainer.epochs * (self.steps_per_epoch or 0))

        self.state: dict[str, rdzv.Stateful] = {}  # what the data adds to a checkpoint
        self.loader: AnyLoader
        if is_stream(training):
            self.loader = rdzv.StreamLoader(training, batch, self._micro_batch, config.seed, **self._loading)
            self.state["stream"] = self.loader
            self.datasets = [self.loader.first_samples]
        else:
            lengths = self.task.sample_lengths(training)
            order = rdzv.Order(len(training), batch, self._micro_batch, config.seed, lengths=lengths)
            self.loader = rdzv.Loader(training, order, workers=self.hardware.loader_workers, **self._loading)
            self.datasets = [training]

        self.validation_loader: rdzv.Loader | None = None
        if validation is None:
            needs = "it needs validation data, and this task's build_data gives none"
            require(trainer.patience is None, "trainer.patience", trainer.patience, needs)
            require(trainer.monitor == "val/loss", "trainer.monitor", trainer.monitor, needs)
        else:
            _warn_of_wrong_direction(trainer)
            self._add_validation(_read_whole(validation) if is_stream(validation) else validation)

    @property
    def evaluate_every(self) -> int | None:
        if self.validation_loader is None:
            return None
        epoch = self.steps_per_epoch or FEWEST_STEPS_BETWEEN_EVALUATIONS
        return self.config.trainer.eval_every or epoch * math.ceil(FEWEST_STEPS_BETWEEN_EVALUATIONS / epoch)

    @property
    def loaders(self) -> list[AnyLoader]:
        return [self.loader, self.validation_loader] if self.validation_loader else [self.loader]

    def _add_validation(self, dataset: Any) -> None:
        """An evaluation is one batch of every validation sample, so none is padded or dropped."""
        lengths = self.task.sample_lengths(dataset)
        order = rdzv.Order.for_validation(len(dataset), self._micro_batch, self.config.seed, lengths=lengths)
        self.validation_loader = rdzv.Loader(dataset, order, workers=self.hardware.loader_workers, **self._loading)
        self.datasets.append(dataset)

    @property
    def _loading(self) -> dict[str, Any]:
        """A loader is faster with its own defaults than with hooks that do the same."""
        hooks = {name: getattr(self.task, name) for name in ("collate", "batch_weight")}
        own = {name: hook for name, hook in hooks.items() if hook is not getattr(Hooks, name)}
        return {**own, "device": self.hardware.device, "float_dtype": self.hardware.float_dtype}


def _warn_of_wrong_direction(trainer: TrainerConfig) -> None:
    if trainer.monitor_mode == "min" and HIGHER_IS_BETTER.search(trainer.monitor):
        rdzv.say(
            f"Warning: the lowest {trainer.monitor} will count as the best. Did you mean trainer.monitor_mode=max?"
        )


def _read_whole(stream: Iterable[Any]) -> list[Any]:
    """Every evaluation takes the same samples, so a validation stream is read once."""
    samples: list[Any] = []
    room = psutil.virtual_memory().available / 2
    for sample in stream:
        samples.append(sample)
        is_crowded = len(samples) % 256 == 0 and psutil.virtual_memory().available < room
        if is_crowded or len(samples) > MOST_STREAMED_FOR_VALIDATION:
            raise rdzv.RdzvError(
                f"The validation stream is kept in memory, but goes on after {len(samples):,} samples. "
                "Give a part of it, as .take(1000) or itertools.islice does, or a map-style dataset."
            )
    if not samples:
        raise rdzv.RdzvError("The validation stream has no samples. Give None in its place.")
    return samples
