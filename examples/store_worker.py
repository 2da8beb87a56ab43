"""A PC's half of the way without etcd. Set WORLD_SIZE to 2 on both PCs, and RANK to 0 on one and 1 on the other. Then:

python examples/store_worker.py MAC_IP
"""

import sys

import torch
import torch.distributed as dist

import rdzv

if len(sys.argv) != 2:
    sys.exit(__doc__)
device = rdzv.init_process_group(store=sys.argv[1])
total = torch.tensor([dist.get_rank() + 1], device=device)
dist.all_reduce(total)
print(f"[rank {dist.get_rank()}] on {device}: the sum is {total.item()}")
dist.barrier()  # so that nobody hangs up on a peer that is still receiving
dist.destroy_process_group()
