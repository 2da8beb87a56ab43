"""Starts NCCL with a peer that never comes, gives up as a regroup would, and goes on with a new group."""

import threading
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

import rdzv
from rdzv.base.errors import GenerationBroken
from rdzv.base.timeouts import timeouts
from rdzv.group import nccl
from rdzv.group.gloo import GlooGroup
from tests.harness.processes import until


def give_up(seconds):
    if seconds > 3:
        raise GenerationBroken("a peer was lost")


def threads():
    return [each.name for each in threading.enumerate() if each.name in ("rdzv-nccl", "rdzv-connect")]


timeouts.nccl_connect = 10
gpu = rdzv.pick_device("cuda")
for rank in range(2):  # the first waits inside NCCL, and the second for the first's address
    half_a_pair = SimpleNamespace(rank=rank, nodes=["a", "b"], address="127.0.0.1")
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=timeouts.nccl_connect))  # a run's store gives up with its generation
    abandoned = nccl.NcclGroup(half_a_pair, store, lambda _: None)
    with suppress(GenerationBroken):
        abandoned.connect(gpu, give_up)
        raise AssertionError("connected to nobody")
    abandoned.discard()
    print("gave up", rank, flush=True)

gloo = GlooGroup(dist.HashStore(), 0, ["a"], "127.0.0.1", lambda _: None)
group = nccl.NcclGroup(gloo, dist.HashStore(), lambda _: None)
group.connect(gpu, lambda _: None)
group.start_sum(tensor := torch.full([8], 3.0, device=gpu))
group.wait()
assert tensor.eq(3).all()
group.close()
print("new group works", flush=True)
until(lambda: not threads(), lambda: f"the end of {threads()}", seconds=45)
print("NCCL has let go")
