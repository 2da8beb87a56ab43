"""What the loop asks of a way to divide the model, and what the three ways share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import rdzv
from train.optimizers import build_optimizer
from train.parallel.blueprint import Blueprint
from train.parallel.capacity import Capacity, gigabytes, measure_capacity
from train.preparation import Preparation

Compute = Callable[[rdzv.Step, rdzv.Loader], None]
"""This worker's part of a step or an evaluation, up to the commit."""


class DoesNotFit(Exception):
    """The model cannot be divided among these workers. Every one of them raises it alike."""


class Engine(ABC):
    """Its constructor refuses a task that cannot be divided this way, before the worker joins."""

    same_samples = False  # whether every worker computes every loss

    def __init__(self, prepared: Preparation, blueprint: Blueprint) -> None:
        self.mode = prepared.config.parallel.mode
        self.task = prepared.task
        self.hardware = prepared.hardware
        self.blueprint = blueprint
        self.capacity = measure_capacity(self.hardware, prepared.config.parallel.memory_gb)

        probe = nn.Parameter(torch.ones(2, 3))  # shows what the optimizer keeps for a parameter
        probe.grad = torch.ones(2, 3)
        optimizer = build_optimizer(prepared.config.optimizer, [probe])
        optimizer.step()
        states = [each for each in optimizer.state[probe].values() if torch.is_tensor(each) and each.dim()]
        self._full_states = sum(each.shape == probe.shape for each in states)
        self._has_other_states = self._full_states < len(states)

    @abstractmethod
    def divide(self, team: rdzv.Team) -> tuple[nn.Module, Compute]:
        """This worker's part of the model, with the first weights."""

    def must_match(self) -> dict[str, str]:
        """What a node is turned away for, besides the run's settings."""
        return {}

    def refusal(self, why: str) -> rdzv.RdzvError:
        return rdzv.RdzvError(
            f"parallel={self.mode} cannot be used: {why} docs/large-models.md says what each mode needs."
        )

    def training_bytes(self, parameters: Iterable[nn.Parameter]) -> int:
        """Of the weights, their gradients and the optimizer's state."""
        held = (each.to_local() if isinstance(each, DTensor) else each for each in parameters)
        return sum(each.nbytes * (2 + self._full_states if each.requires_grad else 1) for each in held)

    def capacities(self, team: rdzv.Team) -> list[Capacity]:
        return [Capacity(*each) for each in team.gather(self.capacity)]

    def backward(self, step: rdzv.Step, model: nn.Module, batch: Any, weight: float) -> None:
        with self.hardware.autocast():
            loss, metrics = self.task.loss(model, batch)
        weighted = weigh(step, loss, metrics, weight)
        if not step.is_evaluation:
            weighted.backward()


class CuttingEngine(Engine):
    """One that cuts tensors into equal pieces."""

    def __init__(self, prepared: Preparation, blueprint: Blueprint) -> None:
        super().__init__(prepared, blueprint)
        if self.hardware.device.type == "mps":
            raise self.refusal("torch cannot divide tensors on MPS. Use parallel=pipeline, or trainer.device=cpu.")
        if self._has_other_states:
            raise self.refusal("this optimizer's state cannot be cut as its parameters are. Use parallel=pipeline.")

    def require_room(self, team: rdzv.Team, own_bytes: float) -> None:
        for need, worker in zip(team.gather(own_bytes), self.capacities(team), strict=True):
            if need > worker.memory:
                raise DoesNotFit(
                    f"The model does not fit: as one of {team.size}, {worker.name} needs {gigabytes(need)}, "
                    f"and has {gigabytes(worker.memory)}."
                )


def weigh(step: rdzv.Step, loss: Tensor, metrics: dict[str, Tensor], weight: float) -> Tensor:
    """The loss that a backward pass starts from."""
    step.measure({**metrics, "loss": loss}, weight)
    return loss * (weight * step.loss_scale)
