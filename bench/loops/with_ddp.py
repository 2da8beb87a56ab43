"""Stock DDP. It loads no checkpoint after a restart, so its pauses are shorter than a real script's."""

from datetime import timedelta
from itertools import count

import torch
import torch.distributed as dist

from bench.loops.common import loss_of, model, optimizer, record

dist.init_process_group("gloo", timeout=timedelta(seconds=5))
wrapped = torch.nn.parallel.DistributedDataParallel(model)
for step in count(1):
    optimizer.zero_grad()
    loss_of(wrapped).backward()
    optimizer.step()
    record(step, dist.get_world_size())
