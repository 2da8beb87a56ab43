"""Weights for evaluations and exports that differ from those in training: a moving average, or an optimizer's own.

As the state's `rdzv.evaluation_weights`, they are what a checkpoint gives to whoever asks for the run's weights.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

import rdzv
from train.config import Config
from train.optimizers.building import is_schedule_free
from train.targets import require

MOST_OF_THE_START = 0.1  # in a run's last average


class EvaluationWeights(ABC):
    """Only parameters that train have any. Frozen ones and buffers are the model's own."""

    def __init__(self, model: nn.Module) -> None:
        state = model.state_dict(keep_vars=True)
        self._parameters = {key: each for key, each in state.items() if isinstance(each, nn.Parameter)}

    @abstractmethod
    def in_model(self) -> AbstractContextManager[None]:
        """Afterwards the model has its training weights again, to the bit."""

    def updating(self) -> AbstractContextManager[None]:
        """Around the optimizer's step."""
        return nullcontext()

    def state_dict(self) -> dict[str, Tensor]:
        values = self._values()
        return {key: values[parameter] for key, parameter in self._parameters.items() if parameter in values}

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None: ...

    @abstractmethod
    def _values(self) -> Mapping[Tensor, Tensor]:
        """By parameter."""


class MovingAverage(EvaluationWeights):
    """It equals that of torch's `AveragedModel`, which would copy the frozen weights too."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__(model)
        self._move = get_ema_multi_avg_fn(decay)
        self._averages: dict[Tensor, Tensor] = {}

    @contextmanager
    def in_model(self) -> Iterator[None]:
        with _restoring(list(self._averages)):
            _assign(self._averages)
            yield

    @contextmanager
    def updating(self) -> Iterator[None]:
        if not self._averages:
            yield
            self._add_new_parameters()
            return
        self._add_new_parameters()  # one that has just thawed had this value all along
        yield
        alike: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for parameter, average in self._averages.items():
            if not parameter.is_meta:
                averages, weights = alike[average.device, average.dtype, type(average)]
                averages.append(average)
                weights.append(parameter.detach().to(average.dtype))
        for averages, weights in alike.values():
            self._move(averages, weights, None)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        saved = {parameter: state[key] for key, parameter in self._parameters.items() if key in state}
        self._averages = {each: value.to(each.device, _wide_type(each)) for each, value in saved.items()}

    def _values(self) -> Mapping[Tensor, Tensor]:
        return self._averages

    def _add_new_parameters(self) -> None:
        for parameter in self._parameters.values():
            if parameter.requires_grad and parameter not in self._averages:
                self._averages[parameter] = parameter.detach().to(_wide_type(parameter), copy=True)


class OfOptimizer(EvaluationWeights):
    """Those that a schedule-free optimizer's `eval` works out."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        super().__init__(model)
        self._optimizer = optimizer

    @contextmanager
    def in_model(self) -> Iterator[None]:
        with _restoring(self._trained()):  # `train` undoes `eval` only up to rounding
            self._optimizer.eval()
            try:
                yield
            finally:
                self._optimizer.train()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """They follow from the optimizer's state."""

    def _values(self) -> Mapping[Tensor, Tensor]:
        with self.in_model():
            return {each: each.detach().clone() for each in self._trained()}

    def _trained(self) -> list[Tensor]:
        held = [each for group in self._optimizer.param_groups for each in group["params"]]
        return [each for each in held if each.requires_grad or self._optimizer.state.get(each)]


def choose_evaluation_weights(
    config: Config, model: nn.Module, optimizer: torch.optim.Optimizer
) -> EvaluationWeights | None:
    decay, has_one_model = config.trainer.ema, config.sync.mode not in ("diloco", "stream")
    why_not = f"with sync={config.sync.mode}, each worker would average its own copy of the weights. Use another sync"
    if is_schedule_free(optimizer):
        require(decay is None, "trainer.ema", decay, "a schedule-free optimizer averages the weights itself")
        require(has_one_model, "optimizer._target_", config.optimizer["_target_"], why_not)
        return OfOptimizer(model, optimizer)
    if decay is None:
        return None
    require(has_one_model, "trainer.ema", decay, why_not)
    return MovingAverage(model, decay)


def warn_of_slow_average(config: Config, steps: int) -> None:
    decay = config.trainer.ema
    if decay and not config.trainer.continue_from and (share := decay ** (steps - 1)) > MOST_OF_THE_START:
        rdzv.say(
            f"Warning: with trainer.ema={decay}, the weights of step 1 still make up {share:.0%} of the average "
            f"after {steps} steps. Try a lower value."
        )


@contextmanager
def _restoring(parameters: list[Tensor]) -> Iterator[None]:
    before = {each: each.detach().clone() for each in parameters}
    try:
        yield
    finally:
        _assign(before)


@torch.no_grad()
def _assign(values: Mapping[Tensor, Tensor]) -> None:
    for parameter, value in values.items():
        parameter.copy_(value)


def _wide_type(parameter: Tensor) -> torch.dtype:
    """In 16 bits, an average's small steps would be rounded away."""
    return torch.promote_types(parameter.dtype, torch.float32)
