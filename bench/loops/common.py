"""The same tiny job for every system: a 10 ms step, and a line in steps.log for each one that is committed."""

import os
import time
from functools import cache
from pathlib import Path

import torch

torch.manual_seed(0)
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def loss_of(module: torch.nn.Module) -> torch.Tensor:
    time.sleep(0.01)
    loss: torch.Tensor = module(torch.randn(8, 64)).square().mean()
    return loss


def record(step: int, workers: int) -> None:
    with open("steps.log", "a") as log:
        log.write(f"{step} {workers} {os.getpid()} {time.time()}\n")


@cache
def note_start() -> None:
    """When this worker was first given work, even if only to be timed."""
    Path("started").write_text(str(time.time()))
