"""What the Trainer asks of a `parallel` mode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

import rdzv
from train.evaluation.summary import Record
from train.hardware.memory import repeating_if_out_of_memory
from train.optimizers.evaluation_weights import warn_of_slow_average
from train.optimizers.updater import Updater
from train.preparation.run_setup import AnyLoader, RunSetup

MicroBatches = Iterator[tuple[Any, float, bool]]
"""Each batch on the device, its weight, and whether it is this worker's last in the step."""

RunPipeline = Callable[[rdzv.Step, AnyLoader, Record], None]


@dataclass(frozen=True)
class LocalModel:
    """What one worker trains: the whole model, or its shard."""

    model: nn.Module
    updater: Updater
    steps: Callable[[], Iterator[rdzv.Step]]
    run_pipeline: RunPipeline | None = None  # a pipeline interleaves the passes of a step, so it runs them itself


class Strategy(ABC):
    """Its constructor builds the model, and refuses a task that it cannot train, before the worker joins."""

    is_sharded: bool
    whole_model: nn.Module

    def __init__(self, setup: RunSetup) -> None:
        self.setup = setup
        self.task = setup.task
        self.hardware = setup.hardware
        warn_of_slow_average(setup.config, setup.steps)

    @abstractmethod
    def make_worker(self) -> rdzv.Replica | rdzv.Team:
        """The context manager that joins the run."""

    @abstractmethod
    def work(self, train: Callable[[LocalModel], None]) -> None:
        """Inside that context: call `train` until the run is complete."""

    def micro_batches(self, model: nn.Module, step: rdzv.Step, loader: AnyLoader) -> MicroBatches:
        """Those that this worker runs through its model."""
        return loader.micro_batches(step)

    @abstractmethod
    def backward(self, step: rdzv.Step, loss: Tensor, weight: float, metrics: dict[str, Tensor], *, last: bool) -> None:
        """As `step.backward`."""

    def repeating_if_out_of_memory(self, step: rdzv.Step, loader: AnyLoader) -> AbstractContextManager[None]:
        return repeating_if_out_of_memory(step, loader)
