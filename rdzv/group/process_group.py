"""The torch `ProcessGroup` that DDP, FSDP, DTensor and pipelining run on. backend.py hands it to torch.

It passes each operation to one of two runners:

- `GlooRunner`, for a plain script, has Gloo's own operations and futures, on host copies of the tensors.
- `GroupRunner`, for a Team, uses a `Group`. So it works over NCCL and the relay too, and a lost peer ends its waits.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from rdzv.base.errors import GenerationBroken, RdzvError
from rdzv.group import collectives
from rdzv.group.base import Group, Wait
from rdzv.group.staging import Staged


@dataclass(frozen=True)
class Operation:
    """One row of the table in `ProcessGroup`. A runner refuses an operation whose column is None."""

    name: str  # in `torch.distributed`
    on_gloo: str | None  # the name of Gloo's method
    on_group: Callable[..., Wait | None] | None
    reads: int | None = None  # the position of the argument that holds the input tensors
    writes: int | None = None  # and of the one that holds the output tensors

    def __get__(self, group: "ProcessGroup | None", owner: type | None = None) -> Any:
        """Makes each row a method."""
        if group is None:
            return self
        return lambda *arguments, **options: group.runner.start(self, *arguments, **options)


class Runner(Protocol):
    def start(self, operation: Operation, *arguments: Any, **options: Any) -> dist.Work: ...


class ProcessGroup(dist.ProcessGroup):
    allreduce = Operation("all_reduce", "allreduce", collectives.all_reduce, reads=0, writes=0)
    allreduce_coalesced = Operation("all_reduce_coalesced", "allreduce_coalesced", None, reads=0, writes=0)
    broadcast = Operation("broadcast", "broadcast", collectives.broadcast, reads=0, writes=0)
    reduce = Operation("reduce", "reduce", None, reads=0, writes=0)
    gather = Operation("gather", "gather", None, reads=1, writes=0)
    scatter = Operation("scatter", "scatter", collectives.scatter, reads=1, writes=0)
    allgather = Operation("all_gather", "allgather", None, reads=1, writes=0)
    all_gather_single = Operation(
        "all_gather_single", "_allgather_base", collectives.all_gather_single, reads=1, writes=0
    )
    all_gather_single_coalesced = Operation("a coalesced all_gather", None, collectives.all_gather_each)
    reduce_scatter = Operation("reduce_scatter", "reduce_scatter", None, reads=1, writes=0)
    reduce_scatter_single = Operation(
        "reduce_scatter_single", "_reduce_scatter_base", collectives.reduce_scatter_single, reads=1, writes=0
    )
    reduce_scatter_single_coalesced = Operation("a coalesced reduce_scatter", None, collectives.reduce_scatter_each)
    alltoall = Operation("all_to_all", "alltoall", None, reads=1, writes=0)
    all_to_all_single = Operation("all_to_all_single", "alltoall_base", None, reads=1, writes=0)
    send = Operation("send", "send", collectives.send, reads=0)
    recv = Operation("recv", "recv", collectives.recv, writes=0)
    recv_anysource = Operation("recv from any source", "recv_anysource", None, writes=0)
    barrier = Operation("barrier", "barrier", collectives.barrier)

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def __init__(self, backend: str, rank: int, size: int, runner: Runner) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.runner = runner
        self._backend_name = backend
        self._name = self._description = ""

    # By default torch asks a C++ backend for these. We register none, because FSDP would then bypass the table.
    def getBackendName(self) -> str:
        return self._backend_name

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


class GlooRunner:
    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo

    def start(self, operation: Operation, *arguments: Any, **options: Any) -> dist.Work:
        if operation.on_gloo is None:
            raise RdzvError(
                f"Over Gloo, rdzv.init_process_group lacks {operation.name}. "
                "docs/devices.md lists the operations that it has."
            )
        outputs: list[Staged] = []

        def on_host(value: Any, position: int) -> Any:
            if position not in (operation.reads, operation.writes):
                return value
            if isinstance(value, list):
                return [on_host(item, position) for item in value]
            staged = Staged(value, fill=position == operation.reads)
            if position == operation.writes:
                outputs.append(staged)
            return staged.host()

        host_arguments = [on_host(value, position) for position, value in enumerate(arguments)]
        work = getattr(self._gloo, operation.on_gloo)(*host_arguments, **options)
        return _GlooWork(work, outputs, result=[] if operation.writes is None else arguments[operation.writes])


class GroupRunner:
    def __init__(self, group: Group, paused: Callable[[], AbstractContextManager[None]]) -> None:
        """`paused` is entered for each wait, so that waiting for a peer is not taken for a hang."""
        self._group = group
        self._paused = paused
        self.failure = ""  # why the generation broke, if it did so in an operation

    def start(self, operation: Operation, *arguments: Any, **options: Any) -> dist.Work:
        if operation.on_group is None:
            raise RdzvError(
                f"A Team's process group lacks {operation.name}. docs/own-loop.md lists the operations that it has."
            )
        with self.waiting():
            return _GroupWork(self, operation.on_group(self._group, *arguments, **options))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        try:
            with self._paused():
                yield
        except GenerationBroken as error:
            self.failure = str(error)
            raise


class _GlooWork(dist.Work):
    """Gloo's work, followed by the copy of its outputs back to their device."""

    def __init__(self, work: dist.Work, outputs: list[Staged], result: Any) -> None:
        super().__init__()
        self._work = work
        self._outputs = outputs
        self._result = result

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        done = self._work.wait(timeout)
        _copy_back(self._outputs)
        return done

    def is_completed(self) -> bool:
        if completed := self._work.is_completed():
            self.wait()
        return completed

    def get_future(self) -> torch.futures.Future[Any]:
        outputs, result = self._outputs, self._result

        def finish(future: torch.futures.Future[Any]) -> Any:
            future.wait()  # raises what the operation raised
            _copy_back(outputs)
            return result

        return self._work.get_future().then(finish)

    def result(self) -> Any:
        return self._result

    def _source_rank(self) -> int:
        return self._work._source_rank()


class _GroupWork(dist.Work):
    def __init__(self, runner: GroupRunner, wait: Wait | None) -> None:
        """`wait` is None for an operation that is already complete."""
        super().__init__()
        self._runner = runner
        self._wait = wait

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        wait, self._wait = self._wait, None
        if wait:
            with self._runner.waiting():
                wait()
        return True


def _copy_back(outputs: list[Staged]) -> None:
    """Empties the list, because a second copy would undo what the caller has done to its tensors since."""
    for staged in outputs:
        staged.start_copying_back()
    for staged in outputs:
        staged.wait()
    outputs.clear()
