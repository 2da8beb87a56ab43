"""A process group for plain scripts: NCCL where it can be used, else a Gloo that only ever sees host tensors."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from rdzv.base import console
from rdzv.base.devices import pick_device
from rdzv.base.failures import explain_errors
from rdzv.group.gloo import connect_once_all_are_here
from rdzv.group.launcher import meet
from rdzv.group.staging import Staged
from rdzv.group.transports import Transports, why_not_nccl

BACKEND = "staged_gloo"


def init_process_group(
    device: str = "auto", timeout: timedelta = timedelta(minutes=30), store: str | None = None
) -> torch.device:
    """In place of `torch.distributed.init_process_group`. Returns this worker's device, as `pick_device` does.

    Without a launcher, `store` is the address of a machine that runs `host_store`.
    """
    explain_errors()
    picked = pick_device(device)
    transports = Transports(console.worker_name(), picked)
    meeting = meet(transports.offer, timeout, store)
    why_gloo = why_not_nccl(meeting.offers)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        transports.tell(why_gloo)
    if why_gloo:
        dist.Backend.register_backend(BACKEND, partial(StagedGroup, meeting.address), devices=["cpu", "cuda", "mps"])
    dist.init_process_group(
        BACKEND if why_gloo else "cpu:gloo,cuda:nccl",
        store=meeting.store,
        rank=meeting.rank,
        world_size=len(meeting.nodes),
        timeout=timeout,
    )
    return picked


def _staging(operation: str, reads: tuple[int, ...] = (), writes: tuple[int, ...] = ()) -> Callable[..., dist.Work]:
    """A method that hands Gloo the twins of its tensors. The numbers are positions among its arguments."""

    def method(self: "StagedGroup", *arguments: Any, **options: Any) -> dist.Work:
        changed: list[Staged] = []

        def twin(value: Any, position: int) -> Any:
            if isinstance(value, list):
                return [twin(item, position) for item in value]
            staged = Staged(value, fill=position in reads)
            if position in writes:
                changed.append(staged)
            return staged.host()

        hosted = [twin(value, at) if at in reads + writes else value for at, value in enumerate(arguments)]
        work = getattr(self.gloo, operation)(*hosted, **options)
        return _StagedWork(work, changed, result=arguments[writes[0]] if writes else [])

    return method


class NamedGroup(dist.ProcessGroup):
    def __init__(self, backend: str, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._backend_name = backend
        self._name = self._description = ""

    # torch would ask these of a C++ backend, and with one registered, FSDP would go round our methods.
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


class StagedGroup(NamedGroup):
    """torch renamed three operations in 2.13, so those have both names."""

    def __init__(self, address: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(BACKEND, rank, size)
        self.gloo = connect_once_all_are_here(store, rank, size, address, timeout)

    allreduce = _staging("allreduce", reads=(0,), writes=(0,))
    allreduce_coalesced = _staging("allreduce_coalesced", reads=(0,), writes=(0,))
    broadcast = _staging("broadcast", reads=(0,), writes=(0,))
    reduce = _staging("reduce", reads=(0,), writes=(0,))
    allgather = _staging("allgather", reads=(1,), writes=(0,))
    all_gather_single = _allgather_base = _staging("_allgather_base", reads=(1,), writes=(0,))
    gather = _staging("gather", reads=(1,), writes=(0,))
    scatter = _staging("scatter", reads=(1,), writes=(0,))
    reduce_scatter = _staging("reduce_scatter", reads=(1,), writes=(0,))
    reduce_scatter_single = _reduce_scatter_base = _staging("_reduce_scatter_base", reads=(1,), writes=(0,))
    all_to_all_single = alltoall_base = _staging("alltoall_base", reads=(1,), writes=(0,))
    alltoall = _staging("alltoall", reads=(1,), writes=(0,))
    send = _staging("send", reads=(0,))
    recv = _staging("recv", writes=(0,))
    recv_anysource = _staging("recv_anysource", writes=(0,))
    barrier = _staging("barrier")


class _StagedWork(dist.Work):
    def __init__(self, work: dist.Work, changed: list[Staged], result: Any) -> None:
        super().__init__()
        self._work = work
        self._changed = changed
        self._result = result

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        done = self._work.wait(timeout)
        _copy_back(self._changed)
        return done

    def is_completed(self) -> bool:
        if completed := self._work.is_completed():
            self.wait()
        return completed

    def get_future(self) -> torch.futures.Future[Any]:
        changed, result = self._changed, self._result

        def finish(future: torch.futures.Future[Any]) -> Any:
            future.wait()  # raises what the operation raised
            _copy_back(changed)
            return result

        return self._work.get_future().then(finish)

    def result(self) -> Any:
        return self._result

    def _source_rank(self) -> int:
        return self._work._source_rank()


def _copy_back(changed: list[Staged]) -> None:
    """Only once, since the caller may go on to change its tensors."""
    for staged in changed:
        staged.start_copying_back()
    for staged in changed:
        staged.wait()
    changed.clear()
