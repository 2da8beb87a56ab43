"""Setting up torch's default process group: for a plain script, and for a Team."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from rdzv.base import console
from rdzv.base.devices import pick_device
from rdzv.base.errors import GenerationBroken, RdzvError
from rdzv.base.failures import explain_errors
from rdzv.group.base import Group
from rdzv.group.gloo import connect_once_all_are_here
from rdzv.group.launcher import meet
from rdzv.group.process_group import GlooRunner, GroupRunner, ProcessGroup
from rdzv.group.transports import Transports, why_not_nccl

SCRIPT_BACKEND = "staged_gloo"
TEAM_BACKEND = "rdzv"
DEVICES = ["cpu", "cuda", "mps"]

_registration = threading.Lock()  # a process has one table of backends and one excepthook, whichever thread asks


def init_process_group(
    device: str = "auto", timeout: timedelta = timedelta(minutes=30), store: str | None = None
) -> torch.device:
    """In place of `torch.distributed.init_process_group`. Returns this worker's device, as `pick_device` does.

    It uses NCCL where it can, and otherwise a Gloo that only ever sees host tensors.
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
        dist.Backend.register_backend(SCRIPT_BACKEND, partial(staged_gloo, meeting.address), devices=DEVICES)
    dist.init_process_group(
        SCRIPT_BACKEND if why_gloo else "cpu:gloo,cuda:nccl",
        store=meeting.store,
        rank=meeting.rank,
        world_size=len(meeting.nodes),
        timeout=timeout,
    )
    return picked


def staged_gloo(address: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    """torch calls this for a plain script's default group, and again for each `new_group`."""
    gloo = connect_once_all_are_here(store, rank, size, address, timeout)
    return ProcessGroup(SCRIPT_BACKEND, rank, size, GlooRunner(gloo))


@contextmanager
def as_default_process_group(group: Group, paused: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Make `group` torch's default process group. If a peer is lost, the block ends with `GenerationBroken`."""
    runner = GroupRunner(group, paused)
    process_group = ProcessGroup(TEAM_BACKEND, group.rank, group.size, runner)

    def whole_team(store: dist.Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
        if size != group.size:
            raise RdzvError("In a Team, a process group must have all workers. Call new_group without `ranks`.")
        return process_group

    with _registration:
        excepthook = sys.excepthook
        dist.Backend.register_backend(TEAM_BACKEND, whole_team, devices=DEVICES)
        dist.init_process_group(TEAM_BACKEND, store=dist.Store(), rank=group.rank, world_size=group.size)
        sys.excepthook = excepthook  # torch's own hook puts a rank before every line
    try:
        yield
    except Exception:
        if runner.failure:  # torch may have wrapped it in an error of its own
            raise GenerationBroken(runner.failure) from None
        raise
    finally:
        dist.destroy_process_group()
