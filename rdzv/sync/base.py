"""`Exchange`: the interface through which a step combines its gradients, in any mode."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Totals:
    """A step's totals over all workers."""

    weight: float
    own_weight: float
    used: Sequence[bool]  # by parameter; an unused one must keep `grad=None`, so that the optimizer skips it


class Exchange:
    """The exchange of one step's gradients. Nothing lasting changes before `finish`, so a step can be dropped.

    This base class sends nothing, and leaves each worker with the mean over its own samples.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], factor: float) -> None:
        """`factor` undoes the loss scale."""
        self.parameters = parameters
        self.factor = factor
        self.first_sent_at: float | None = None
        self.seconds_in_backward = 0.0  # spent on sending during the backward pass
        self.is_stale = False  # a gradient changed after it was sent

    def during_last_backward(self) -> AbstractContextManager[None]:
        return nullcontext()

    def gradients(self) -> list[torch.Tensor | None]:
        """By parameter, the numbers of this worker's own gradient."""
        return [dense_gradient(each) for each in self.parameters]

    def send(self) -> None:
        """Start sending all that is not sent yet. The group's next `wait` completes it."""

    def finish(self, totals: Totals) -> None:
        """Set each gradient to the mean."""
        if gradients := [each for each in self.gradients() if each is not None]:
            _multiply(gradients, self.factor / totals.own_weight)


def _multiply(tensors: list[torch.Tensor], factor: float) -> None:
    if all(each.is_cpu and each.dtype == torch.float32 for each in tensors):
        # Given a number, torch would make this tensor anew for each of the others.
        torch._foreach_mul_(tensors, torch.scalar_tensor(factor, dtype=torch.float32, device="cpu"))
    else:
        torch._foreach_mul_(tensors, factor)


def dense_gradient(parameter: nn.Parameter) -> torch.Tensor | None:
    gradient = parameter.grad
    if gradient is not None and gradient.layout != torch.strided:
        gradient = parameter.grad = gradient.to_dense()
    return gradient


def gradient_to_fill(parameter: nn.Parameter) -> torch.Tensor:
    if (gradient := dense_gradient(parameter)) is None:
        gradient = parameter.grad = torch.zeros_like(parameter)
    return gradient
