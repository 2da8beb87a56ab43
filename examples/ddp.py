"""An ordinary DDP script. `rdzv.init_process_group` makes it safe on any GPUs, Windows' included. On each node:

torchrun --rdzv_backend=etcd --rdzv_endpoint=MAC_IP:2379 --nnodes=2 examples/ddp.py
"""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

import rdzv

STEPS, MICRO_BATCHES = 200, 2

device = rdzv.init_process_group()  # in place of dist.init_process_group
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1)).to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for _ in range(STEPS):
    optimizer.zero_grad()
    for piece in range(MICRO_BATCHES):
        inputs = torch.rand(32, 2, device=device) * 4 - 2
        with nullcontext() if piece == MICRO_BATCHES - 1 else model.no_sync():
            loss = nn.functional.mse_loss(model(inputs), inputs.prod(dim=1, keepdim=True).sin())
            (loss / MICRO_BATCHES).backward()
    optimizer.step()

total = loss.detach()
dist.all_reduce(total)
print(f"Mean squared error: {total.item() / dist.get_world_size():.4f}")
dist.destroy_process_group()
