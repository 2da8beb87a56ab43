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

from rdzv import addresses
from rdzv.errors import RdzvError
from rdzv.group.transports import ONE_SYSTEM, SYSTEM, Offer
from rdzv.torch_private import mend_windows_store


class _Arrival(BaseModel):
    node: str
    address: str
    system: str
    offer: Offer


@dataclass(frozen=True)
class Meeting:
    store: dist.Store  # fresh, whatever the launcher's holds
    rank: int
    nodes: list[str]
    offers: list[Offer]
    address: str  # this worker's, as its peers can reach it


def meet(offer: Offer, timeout: timedelta) -> Meeting:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        # Windows has no HashStore. This one removes its file when it is freed.
        lonely = dist.FileStore(os.path.join(tempfile.gettempdir(), f"rdzv-{secrets.token_hex(6)}"), 1)
        return Meeting(lonely, 0, ["0"], [offer], addresses.LOOPBACK)
    if sys.platform == "win32":
        mend_windows_store()
    try:
        server, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    except ValueError as error:
        raise RdzvError(f"{error}. Start this script with torchrun.") from error
    store = dist.PrefixStore(_fresh_prefix(server, rank, size), server)
    address = addresses.own_address(os.environ["MASTER_ADDR"])
    me = _Arrival(node=os.environ.get("GROUP_RANK", str(rank)), address=address, system=SYSTEM, offer=offer)
    store.set(f"worker/{rank}", me.model_dump_json())
    everyone = [_Arrival.model_validate_json(store.get(f"worker/{each}")) for each in range(size)]
    for other in everyone:
        if other.system != SYSTEM:
            raise RdzvError(f"{offer.name} runs {SYSTEM} and {other.offer.name} runs {other.system}. {ONE_SYSTEM}.")
    address = addresses.address_among(address, [each.address for each in everyone])
    return Meeting(store, rank, [each.node for each in everyone], [each.offer for each in everyone], address)


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """The launcher's store may hold keys from before a restart, so rank 0 answers each worker's own nonce."""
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
