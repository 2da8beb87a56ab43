"""An ordinary DDP script that knows nothing of rdzv. It trains until a file `stop` appears on rank 0."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
data = TensorDataset(torch.randn(24, 4), torch.randn(24, 1))
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
stop, step = torch.zeros(1), 0
while not stop:
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        step += 1
        with open("steps.log", "a") as log:
            log.write(f"{step} {dist.get_world_size()} {os.getpid()} {time.time()}\n")
        time.sleep(0.05)
    stop = torch.tensor([float(Path("stop").exists())])
    dist.all_reduce(stop)
dist.barrier()
dist.destroy_process_group()
