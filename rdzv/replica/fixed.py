"""Under another launcher (c10d, static, torch's own etcd handler): one group, from RANK and WORLD_SIZE."""

import json
import os
import re
import time

import torch.distributed as dist

from rdzv import addresses
from rdzv.console import Waiting
from rdzv.errors import GenerationBroken
from rdzv.group.base import Alone, Group
from rdzv.group.gloo import GlooGroup
from rdzv.launch import DEFAULT_ID
from rdzv.membership.session import new_id
from rdzv.replica.cluster import Cluster


class FixedCluster(Cluster):
    def __init__(self) -> None:
        given = os.environ.get("TORCHELASTIC_RUN_ID", DEFAULT_ID)
        made_up = re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", given)  # by --standalone
        self.rdzv_id = None if given == DEFAULT_ID or made_up else given
        self._formed = False

    def must_meet(self) -> bool:
        return True

    def next_group(self) -> Group:
        if self._formed:
            raise GenerationBroken("A worker was lost. Only --rdzv_backend=etcd can go on without a restart.")
        self._formed = True
        if int(os.environ["WORLD_SIZE"]) == 1:
            return Alone()
        self._server, rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(_fresh_prefix(self._server, rank, size), self._server)
        own = addresses.own_address(os.environ["MASTER_ADDR"])
        store.set(f"worker/{rank}", json.dumps([os.environ.get("GROUP_RANK", str(rank)), own]))
        nodes, peers = zip(*(json.loads(store.get(f"worker/{each}")) for each in range(size)), strict=True)
        waiting = Waiting(quiet_seconds=0)

        def check(seconds: float) -> None:
            if seconds > 30:
                waiting.because("Still waiting for the other workers to finish this step.")

        return GlooGroup(store, rank, list(nodes), addresses.address_among(own, peers), check)


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """The launcher's store may hold keys from before a restart, so rank 0 answers each worker's own nonce."""
    nonce = new_id()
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
