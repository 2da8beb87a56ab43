"""Lending a group to torch as its default process group, for FSDP, DTensor and pipelining to run on.

So they get whichever transport the workers have, and a lost peer ends their waits with `GenerationBroken`.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from rdzv.base.errors import GenerationBroken, RdzvError
from rdzv.group.backend import NamedGroup
from rdzv.group.base import Group, Wait

BACKEND = "rdzv"
ONLY_SUMS = (
    "A Team's process group can sum, but has no other reduction: step.commit() takes the mean. For FSDP, call "
    "set_gradient_divide_factor(1.0) and set_force_sum_reduction_for_comms(True) on what each fully_shard returns."
)

_registration = threading.Lock()  # a process has one table of backends and one excepthook, whichever thread asks


@contextmanager
def lent_to_torch(group: Group, while_waiting: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    bridge = _Bridge(group, while_waiting)
    with _registration:
        excepthook = sys.excepthook
        dist.Backend.register_backend(BACKEND, lambda *_: bridge, devices=["cpu", "cuda", "mps"])
        dist.init_process_group(BACKEND, store=dist.Store(), rank=group.rank, world_size=group.size)
        sys.excepthook = excepthook  # torch's puts a rank before every line
    try:
        yield
    except Exception:
        if bridge.failure:  # which torch may have wrapped in an error of its own
            raise GenerationBroken(bridge.failure) from None
        raise
    finally:
        dist.destroy_process_group()


def _lacking(operation: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RdzvError(f"A Team's process group lacks {operation}. docs/own-loop.md lists the operations that it has.")

    return refuse


class _Bridge(NamedGroup):
    """A collective is complete when it returns: staging would block the host anyway."""

    def __init__(self, group: Group, while_waiting: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__(BACKEND, group.rank, group.size)
        self._group = group
        self._while_waiting = while_waiting
        self.failure = ""

    def allreduce(self, tensors: list[torch.Tensor], options: Any = None) -> dist.Work:  # type: ignore[override]
        if options and options.reduceOp != dist.ReduceOp.SUM:
            raise RdzvError(ONLY_SUMS)
        wholes = [tensor.detach().contiguous() for tensor in tensors]
        for whole in wholes:
            self._group.start_sum(whole)
        return self._complete(tensors, wholes)

    def broadcast(self, tensors: list[torch.Tensor], options: Any) -> dist.Work:  # type: ignore[override]
        wholes = [tensor.detach().contiguous() for tensor in tensors]
        for whole in wholes:
            self._group.start_broadcast(whole, options.rootRank)
        return self._complete(tensors, wholes)

    def scatter(self, outputs: list[torch.Tensor], pieces: list[Any], options: Any) -> dist.Work:  # type: ignore[override]
        source, own = options.rootRank, outputs[0].detach().contiguous()
        is_source = self._group.rank == source
        for target in (rank for rank in range(self._group.size) if rank != source):
            self._group.start_transfer(pieces[0][target].detach().contiguous() if is_source else own, source, target)
        if is_source:
            own.copy_(pieces[0][source].detach())
        return self._complete(outputs, [own])

    def all_gather_single(self, output: torch.Tensor, own: torch.Tensor, options: Any = None) -> dist.Work:
        rows = output.detach().view(self._group.size, own.numel())
        rows[self._group.rank] = own.detach().flatten()
        for source, row in enumerate(rows):
            self._group.start_broadcast(row, source)
        return self._complete()

    def reduce_scatter_single(self, output: torch.Tensor, terms: torch.Tensor, options: Any = None) -> dist.Work:
        """By way of the whole sum, as Gloo does it."""
        total = terms.detach().clone(memory_format=torch.contiguous_format)
        work = self.allreduce([total], options)
        output.detach().copy_(total.view(self._group.size, *output.shape)[self._group.rank])
        return work

    def all_gather_single_coalesced(self, outputs: list[Any], inputs: list[Any], options: Any = None) -> dist.Work:
        return [self.all_gather_single(*pair) for pair in zip(outputs, inputs, strict=True)][-1]

    def reduce_scatter_single_coalesced(self, outputs: list[Any], inputs: list[Any], options: Any = None) -> dist.Work:
        return [self.reduce_scatter_single(*pair, options) for pair in zip(outputs, inputs, strict=True)][-1]

    # Their names before torch 2.13.
    _allgather_base: Any = all_gather_single
    _reduce_scatter_base: Any = reduce_scatter_single
    allgather_into_tensor_coalesced: Any = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced: Any = reduce_scatter_single_coalesced

    def barrier(self, *_: Any, **__: Any) -> dist.Work:
        return self.allreduce([torch.zeros(1, device="cpu")])

    allgather, gather, reduce, reduce_scatter = map(_lacking, ["all_gather", "gather", "reduce", "reduce_scatter"])
    alltoall = alltoall_base = all_to_all_single = _lacking("all_to_all")

    def send(self, tensors: list[torch.Tensor], target: int, tag: int) -> dist.Work:
        return self._pending(lambda: self._group.send(tensors[0].detach().contiguous(), target))

    def recv(self, tensors: list[torch.Tensor], source: int, tag: int) -> dist.Work:
        return self._pending(lambda: self._group.receive(tensors[0].detach(), source))

    def _complete(self, tensors: Any = (), results: Any = ()) -> dist.Work:
        self._guarded(self._group.wait)
        for tensor, result in zip(tensors, results, strict=True):
            if not tensor.is_contiguous():
                tensor.detach().copy_(result)
        return _Work(None)

    def _pending(self, start: Callable[[], Wait]) -> dist.Work:
        wait = self._guarded(start)
        return _Work(lambda: self._guarded(wait))

    def _guarded(self, call: Callable[[], Any]) -> Any:
        try:
            with self._while_waiting():
                return call()
        except GenerationBroken as error:
            self.failure = str(error)
            raise


class _Work(dist.Work):
    def __init__(self, wait: Wait | None) -> None:
        super().__init__()
        self._wait = wait

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        wait, self._wait = self._wait, None
        if wait:
            wait()
        return True
