"""One job under each system: `race.py SYSTEM MODEL PIECES`, where SYSTEM is `bare`, `ddp` or a sync mode.

MODEL is `gpt`, or the millions of parameters of a stand-in whose micro-batch takes PIECE_SECONDS of sleep.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import rdzv
from bench.loops.common import note_start, record
from bench.loops.sleeping import SleepingLayer
from train.tasks.gpt import GPT
from train.tasks.text import SIZES


class Gpu(nn.Module):
    """Sleeps in place of a GPU: a third of the time for the forward pass, then the gradients come out one by one.

    The sleeps end at set times, so they also hide the CPU's work of adding the gradients up.
    """

    def __init__(self, millions: int) -> None:
        super().__init__()
        self.gradient = torch.randn(500 if millions else 1, 1000)
        self.layers = nn.ParameterList(torch.zeros_like(self.gradient) for _ in range(2 * millions or 1))

    def forward(self) -> torch.Tensor:
        seconds, started = float(os.environ["PIECE_SECONDS"]), time.perf_counter()
        loss = torch.zeros(())
        for index, layer in enumerate(self.layers):
            due = started + seconds * (1 - 2 / 3 * index / len(self.layers))
            loss = SleepingLayer.apply(loss, layer, self.gradient, due)  # type: ignore[no-untyped-call]
        return loss


def text_loss(gpt: nn.Module) -> torch.Tensor:
    tokens = torch.randint(256, (4, 129))
    return functional.cross_entropy(gpt(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def plain_loop(loss_of: Callable[[], torch.Tensor], pieces: int, workers: int, no_sync: Callable[[], Any]) -> None:
    note_start()
    for step in count(1):
        optimizer.zero_grad()
        for piece in range(pieces):
            with nullcontext() if piece == pieces - 1 else no_sync():
                (loss_of() / pieces).backward()
        optimizer.step()
        record(step, workers)


system, size, pieces = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.manual_seed(0)
model = GPT(*SIZES["medium"], context=128, dropout=0) if size == "gpt" else Gpu(int(size))
loss_of: Callable[..., torch.Tensor] = text_loss if size == "gpt" else lambda gpu: gpu()
# A GPU's update takes next to no time, and plain SGD comes nearest to that.
optimizer = (partial(torch.optim.AdamW, fused=True) if size == "gpt" else torch.optim.SGD)(model.parameters(), lr=1e-4)

if system == "bare":
    plain_loop(partial(loss_of, model), pieces, 1, nullcontext)
elif system == "ddp":
    dist.init_process_group("gloo")
    wrapped, workers = nn.parallel.DistributedDataParallel(model), dist.get_world_size()
    plain_loop(partial(loss_of, wrapped), pieces // workers, workers, wrapped.no_sync)
else:
    sync = rdzv.Sync(mode=system)  # type: ignore[arg-type]
    sync = replace(sync, warmup_steps=int(os.environ.get("WARMUP_STEPS", sync.warmup_steps)))
    settings = rdzv.Settings(steps=int(os.environ.get("STEPS", 10**9)), sync=sync)
    with rdzv.Replica({"model": model, "optimizer": optimizer}, settings) as replica:
        for step in replica.steps():
            note_start()
            for piece in (mine := step.share(pieces)):
                step.backward(loss_of(model), last=piece == mine[-1])
            if step.commit():
                optimizer.step()
                record(step.number, replica.nodes)
