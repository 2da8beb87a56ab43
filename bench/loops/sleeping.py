"""A layer whose backward pass gives a ready-made gradient at a set time, in place of a GPU."""

import time
from typing import Any

import torch


class SleepingLayer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: torch.Tensor, _: torch.Tensor, gradient: torch.Tensor, due: float) -> Any:
        context.gradient, context.due = gradient, due
        return loss + 0

    @staticmethod
    def backward(context: Any, *upstream: Any) -> Any:
        gradient = context.gradient.clone()
        time.sleep(max(0, context.due - time.perf_counter()))
        return upstream[0], gradient, None, None
