"""The smallest check that the machines can talk. It is plain PyTorch; run it on two nodes, N being 0 and 1:

torchrun --nnodes=2 --node_rank=N --rdzv_backend=etcd --rdzv_endpoint=MAC_IP:2379 examples/all_gather.py
"""

import socket

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
print(f"[rank {rank}] world_size={world_size} device={device} hostname={socket.gethostname()}\n", end="")

# Gloo gets a copy on the CPU: on Windows, a CUDA tensor can crash it.
mine = torch.tensor([rank], device=device).cpu()
gathered = [torch.empty_like(mine) for _ in range(world_size)]
dist.all_gather(gathered, mine)
print(f"[rank {rank}] gathered={[int(each) for each in gathered]}\n", end="")

dist.barrier()  # so that nobody hangs up on a peer that is still receiving
dist.destroy_process_group()
