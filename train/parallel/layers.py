"""A task's model as a chain of layers, and what passes along it. It is worked out on the meta device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import rdzv
from train.task import CheckedTask

RULE = "With parallel=pipeline, a task's loss must call the model once, and use it in no other way."


class Call(NamedTuple):
    """What a layer is given."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @staticmethod
    def after(output: Any) -> "Call":
        return Call(output if isinstance(output, tuple) else (output,), {})

    def on_meta(self) -> "Call":
        return Call(*tree_map_only(Tensor, lambda each: each.to("meta"), tuple(self)))


class Trace(NamedTuple):
    """One layer at work on one micro-batch."""

    output: Any
    operations: float
    kept_bytes: int  # for the backward pass


def trace(layers: Sequence[nn.Module], call: Call) -> list[Trace]:
    traces = []
    for layer in layers:
        kept: list[Tensor] = []
        keeping = torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: torch.empty(0))
        with torch.enable_grad(), keeping, FlopCounterMode(display=False) as counter:
            output = layer(*call.arguments, **call.options)
        call = Call.after(output)
        traces.append(
            Trace(output, counter.get_total_flops(), sum(each.nbytes for each in kept if not _is_weight(each)))
        )
    return traces


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def call_in(task: CheckedTask, batch: Any, is_training: bool) -> Call:
    """What the task's loss gives the model. The loss is stopped there."""

    def stop(*arguments: Any, **options: Any) -> None:
        raise _Called(Call(arguments, options))

    try:
        task.loss(_ModelStub(stop, is_training), batch)
    except _Called as called:
        call: Call = called.args[0]
        return call
    raise rdzv.RdzvError(f"{RULE} This one does not call it.")


def loss_of(task: CheckedTask, output: Any, batch: Any, is_training: bool) -> tuple[Tensor, dict[str, Tensor]]:
    """The task's loss, had the model given this output."""
    outputs = [output]

    def answer(*_: Any, **__: Any) -> Any:
        if not outputs:
            raise rdzv.RdzvError(f"{RULE} This one calls it twice.")
        return outputs.pop()

    return task.loss(_ModelStub(answer, is_training), batch)


class _Called(BaseException):
    """It passes a task's own `except Exception`."""


class _ModelStub:
    def __init__(self, forward: Callable[..., Any], training: bool) -> None:
        self.forward = forward
        self.training = training

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.forward(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        raise rdzv.RdzvError(f"{RULE} This one uses model.{name}.")
