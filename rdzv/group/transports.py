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
    """What a worker brings to a group."""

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
    """One worker's side of the choice, from group to group."""

    def __init__(self, name: str, device: torch.device) -> None:
        require_gloo()
        self._device = device
        self._told = ""
        self._troubles: dict[frozenset[str], str] = {}  # by the set of cards, so that no regroup waits for it again
        gpu = _gpu_id(device)
        obstacle = _obstacle(device, gpu)
        version = ".".join(map(str, torch.cuda.nccl.version()[:3])) if device.type == "cuda" and not obstacle else ""
        self.offer = Offer(name=name, gpu=gpu or "", no_nccl=obstacle, nccl_version=version)

    def fastest(self, gloo: Group, offers: Sequence[Offer], store: dist.Store, check: Check) -> Group:
        """NCCL beside `gloo` if every worker has it and a GPU of its own, and it connects. Else `gloo`."""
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
        """Once, until it changes."""
        if choice != self._told:
            self._told = choice
            say(choice)

    def _try_nccl(
        self, gloo: Group, offers: Sequence[Offer], store: dist.Store, check: Check
    ) -> tuple[Group, str | None]:
        cards, store = frozenset(offer.gpu for offer in offers), dist.PrefixStore("nccl", store)

        def anyones(trouble: str) -> str | None:
            troubles = zip(offers, gloo.gather(trouble), strict=True)
            return next((f"{offer.name} {each}" for offer, each in troubles if each), None)

        if reason := anyones(self._troubles.get(cards, "")):  # which also starts everyone's clock together
            return gloo, reason

        def check_connecting(seconds: float) -> None:
            check(seconds)
            if seconds > timeouts.nccl_connect:
                raise TimeoutError(f"no connection after {timeouts.nccl_connect} s")
            if seconds > 1 and store.check(["failed"]):
                raise _FailedElsewhere

        nccl, trouble = NcclGroup(gloo, store, check), ""
        with ExitStack() as unless_chosen:
            unless_chosen.callback(nccl.discard)
            try:
                nccl.connect(self._device, check_connecting)
            except GenerationBroken:
                raise
            except _FailedElsewhere:
                pass
            except (RuntimeError, TimeoutError) as error:
                trouble = f"could not start NCCL ({str(error).strip().splitlines()[0]})"
                store.set("failed", "yes")
            if reason := anyones(trouble):
                self._troubles[cards] = trouble  # only now is it known that the cause was no lost peer
                return gloo, reason
            unless_chosen.pop_all()
        return nccl, None


class _FailedElsewhere(Exception):
    """Another worker has given NCCL up, and will say why."""


def _gpu_id(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _obstacle(device: torch.device, gpu: str | None) -> str:
    if gpu is None:
        return f"trains on its {device.type.upper()}"
    if os.environ.get("RDZV_NO_NCCL", "0") not in ("", "0"):
        return "has RDZV_NO_NCCL set"
    return "" if dist.is_nccl_available() else "has no NCCL, which exists only on Linux"
