"""Choosing between NCCL and Gloo. Every worker sees the same offers, so all choose alike."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import combinations

import torch
import torch.distributed as dist
from pydantic import BaseModel

from rdzv.base.console import say
from rdzv.base.errors import GenerationBroken
from rdzv.base.timeouts import timeouts
from rdzv.group.base import Group
from rdzv.group.gloo import require_gloo
from rdzv.group.nccl import NcclGroup
from rdzv.group.waiting import Check


class Offer(BaseModel, frozen=True):
    """What a worker tells the others about its GPU and its NCCL."""

    name: str
    gpu: str = ""  # its UUID
    no_nccl: str = ""  # why this worker cannot use NCCL
    nccl_version: str = ""


def why_not_nccl(offers: Sequence[Offer]) -> str | None:
    for offer in offers:
        if offer.no_nccl:
            return f"{offer.name} {offer.no_nccl}"
    first = offers[0]
    if odd := next((offer for offer in offers if offer.nccl_version != first.nccl_version), None):
        versions = f"{first.name} has NCCL {first.nccl_version} and {odd.name} has {odd.nccl_version}"
        return f"{versions}, which refuse each other"
    shared = [(one, other) for one, other in combinations(offers, 2) if one.gpu == other.gpu]
    return f"{shared[0][0].name} and {shared[0][1].name} share a GPU" if shared else None


class Transports:
    """Chooses the transport of each of a worker's groups, and remembers where NCCL has failed."""

    def __init__(self, name: str, device: torch.device) -> None:
        require_gloo()
        self._device = device
        self._told = ""
        self._failures: dict[frozenset[str], str] = {}  # by set of GPUs, so that a regroup does not try them again
        gpu = _gpu_id(device)
        obstacle = _obstacle(device, gpu)
        version = ".".join(map(str, torch.cuda.nccl.version()[:3])) if device.type == "cuda" and not obstacle else ""
        self.offer = Offer(name=name, gpu=gpu or "", no_nccl=obstacle, nccl_version=version)

    def fastest(self, gloo: Group, offers: Sequence[Offer], store: dist.Store, check: Check) -> Group:
        """An NCCL group, if every worker has NCCL and its own GPU, and if it connects. Otherwise `gloo`."""
        reason, group = why_not_nccl(offers), gloo
        if reason is None:
            group, reason = self._try_nccl(gloo, offers, store, check)
        self.tell(reason)
        return group

    def tell(self, why_gloo: str | None) -> None:
        self.announce(
            f"Using Gloo, as {why_gloo}." if why_gloo else "Using NCCL, as every worker has it and a GPU of its own."
        )

    def announce(self, choice: str) -> None:
        """Print the choice, unless it is the same as the last one."""
        if choice != self._told:
            self._told = choice
            say(choice)

    def _try_nccl(
        self, gloo: Group, offers: Sequence[Offer], store: dist.Store, check: Check
    ) -> tuple[Group, str | None]:
        gpus, store = frozenset(offer.gpu for offer in offers), dist.PrefixStore("nccl", store)

        def gather_failure(own: str) -> str | None:
            """The first worker's failure, if any has one."""
            failures = zip(offers, gloo.gather(own), strict=True)
            return next((f"{offer.name} {each}" for offer, each in failures if each), None)

        # This gather also makes all workers start the connection's timeout together.
        if reason := gather_failure(self._failures.get(gpus, "")):
            return gloo, reason

        def check_connecting(seconds: float) -> None:
            check(seconds)
            if seconds > timeouts.nccl_connect:
                raise TimeoutError(f"no connection after {timeouts.nccl_connect} s")
            if seconds > 1 and store.check(["failed"]):
                raise _FailedElsewhere

        nccl, failure = NcclGroup(gloo, store, check), ""
        with ExitStack() as unless_chosen:
            unless_chosen.callback(nccl.discard)
            try:
                nccl.connect(self._device, check_connecting)
            except GenerationBroken:
                raise
            except _FailedElsewhere:
                pass
            except (RuntimeError, TimeoutError) as error:
                failure = f"could not start NCCL ({str(error).strip().splitlines()[0]})"
                store.set("failed", "yes")
            if reason := gather_failure(failure):
                self._failures[gpus] = failure  # all peers have answered, so the cause was not a lost one
                return gloo, reason
            unless_chosen.pop_all()
        return nccl, None


class _FailedElsewhere(Exception):
    """Another worker has given up on NCCL, and will say why."""


def _gpu_id(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _obstacle(device: torch.device, gpu: str | None) -> str:
    if gpu is None:
        return f"trains on its {device.type.upper()}"
    if os.environ.get("RDZV_NO_NCCL", "0") not in ("", "0"):
        return "has RDZV_NO_NCCL set"
    return "" if dist.is_nccl_available() else "has no NCCL, which exists only on Linux"
