"""Meeting the workers that a launcher names through RANK, WORLD_SIZE and MASTER_ADDR."""

import os
import secrets
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from pydantic import BaseModel

from rdzv.base import addresses
from rdzv.base.errors import RdzvError
from rdzv.group.systems import mixed_systems
from rdzv.group.tcp_store import join_store
from rdzv.group.transports import Offer
from rdzv.membership.place import locate
from rdzv.membership.records import Member
from rdzv.torch_private import fix_windows_store


class _Arrival(BaseModel):
    member: Member
    offer: Offer


@dataclass(frozen=True)
class Meeting:
    store: dist.Store  # empty, even if the launcher's store holds keys from before a restart
    rank: int
    nodes: list[str]
    offers: list[Offer]
    address: str  # this worker's, as its peers can reach it


def meet(offer: Offer, timeout: timedelta, store_at: str | None = None) -> Meeting:
    if not store_at and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        # Windows has no HashStore. This one removes its file when it is freed.
        own_store = dist.FileStore(os.path.join(tempfile.gettempdir(), f"rdzv-{secrets.token_hex(6)}"), 1)
        return Meeting(own_store, 0, ["0"], [offer], addresses.LOOPBACK)
    server, rank, size, host = join_store(store_at, timeout) if store_at else _join_launcher(timeout)
    store = dist.PrefixStore(_fresh_prefix(server, rank, size), server)
    address = addresses.own_address(host)
    node = os.environ.get("GROUP_RANK", str(rank))
    me = Member(id=str(rank), node=node, name=offer.name, address=address, place=locate(address, None))
    store.set(f"worker/{rank}", _Arrival(member=me, offer=offer).model_dump_json())
    everyone = [_Arrival.model_validate_json(store.get(f"worker/{each}")) for each in range(size)]
    members = [each.member for each in everyone]
    if cause := mixed_systems(members):
        raise RdzvError(str(cause))
    address = addresses.address_among(address, [each.address for each in members])
    return Meeting(store, rank, [each.node for each in members], [each.offer for each in everyone], address)


def _join_launcher(timeout: timedelta) -> tuple[dist.Store, int, int, str]:
    if sys.platform == "win32":
        fix_windows_store()
    try:
        server, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    except ValueError as error:
        raise RdzvError(f"{error}. Start this script with torchrun.") from error
    return server, rank, size, os.environ["MASTER_ADDR"]


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """Agree on a prefix that no earlier start has used: rank 0's random nonce.

    A fixed key could hold a value from before a restart. So each worker asks under a nonce of its own, and rank 0
    keeps answering until all have confirmed.
    """
    nonce = secrets.token_hex(6)
    if rank > 0:
        store.set(f"rdzv/hello/{rank}", nonce)
        prefix = store.get(f"rdzv/answer/{nonce}").decode()
        store.set(f"{prefix}/heard/{rank}", "yes")
        return prefix
    while not store.check([f"{nonce}/heard/{other}" for other in range(1, size)]):
        for other in range(1, size):
            store.set(f"rdzv/answer/{store.get(f'rdzv/hello/{other}').decode()}", nonce)
        time.sleep(0.05)
    return nonce
