"""torch's operations, built from the few that every `Group` has.

Each function takes a group, and then the arguments of torch's method. A collective is complete when it returns, since
staging would block the host anyway. `send` and `recv` return their wait.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from rdzv.base.errors import RdzvError
from rdzv.group.base import Group, Wait

Tensors = Sequence[torch.Tensor]

ONLY_SUMS = (
    "A Team's process group can sum, but has no other reduction: step.commit() takes the mean. For FSDP, call "
    "set_gradient_divide_factor(1.0) and set_force_sum_reduction_for_comms(True) on what each fully_shard returns."
)


def all_reduce(group: Group, tensors: Tensors, options: Any = None) -> None:
    if options and options.reduceOp != dist.ReduceOp.SUM:
        raise RdzvError(ONLY_SUMS)
    results = [_contiguous(tensor) for tensor in tensors]
    for result in results:
        group.start_sum(result)
    group.wait()
    _write_back(tensors, results)


def broadcast(group: Group, tensors: Tensors, options: Any) -> None:
    results = [_contiguous(tensor) for tensor in tensors]
    for result in results:
        group.start_broadcast(result, options.rootRank)
    group.wait()
    _write_back(tensors, results)


def scatter(group: Group, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> None:
    source, result = options.rootRank, _contiguous(outputs[0])
    is_source = group.rank == source
    for target in range(group.size):
        if target != source:
            group.start_transfer(_contiguous(inputs[0][target]) if is_source else result, source, target)
    if is_source:
        result.copy_(inputs[0][source].detach())
    group.wait()
    _write_back(outputs, [result])


def all_gather_single(group: Group, output: torch.Tensor, own: torch.Tensor, options: Any = None) -> None:
    rows = output.detach().view(group.size, own.numel())
    rows[group.rank] = own.detach().flatten()
    for source, row in enumerate(rows):
        group.start_broadcast(row, source)
    group.wait()


def reduce_scatter_single(group: Group, output: torch.Tensor, terms: torch.Tensor, options: Any = None) -> None:
    """Sums everything and keeps this worker's slice, as Gloo does."""
    total = terms.detach().clone(memory_format=torch.contiguous_format)
    all_reduce(group, [total], options)
    output.detach().copy_(total.view(group.size, *output.shape)[group.rank])


def all_gather_each(group: Group, outputs: Tensors, inputs: Tensors, options: Any = None) -> None:
    for output, own in zip(outputs, inputs, strict=True):
        all_gather_single(group, output, own)


def reduce_scatter_each(group: Group, outputs: Tensors, inputs: Tensors, options: Any = None) -> None:
    for output, terms in zip(outputs, inputs, strict=True):
        reduce_scatter_single(group, output, terms, options)


def barrier(group: Group, opts: Any = None) -> None:
    """torch passes `opts` by name."""
    all_reduce(group, [torch.zeros(1, device="cpu")])


def send(group: Group, tensors: Tensors, target: int, tag: int) -> Wait:
    return group.send(_contiguous(tensors[0]), target)


def recv(group: Group, tensors: Tensors, source: int, tag: int) -> Wait:
    return group.receive(tensors[0].detach(), source)


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous()


def _write_back(tensors: Tensors, results: Tensors) -> None:
    """A contiguous tensor shares its memory with its result. Any other was copied."""
    for tensor, result in zip(tensors, results, strict=True):
        if not tensor.is_contiguous():
            tensor.detach().copy_(result)
