"""An Accelerate script that resumes by itself, whichever PC is lost. On each PC:

torchrun --rdzv_backend=etcd --rdzv_endpoint=MAC_IP:2379 --nnodes=1:8 examples/with_accelerate.py

A number after the script's name sets the epochs.
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rdzv

CHECKPOINT = Path("outputs/state")

accelerator = Accelerator(cpu=not torch.cuda.is_available())  # without that, each CPU would train alone
inputs = torch.rand(2048, 2, generator=torch.Generator().manual_seed(0)) * 4 - 2
loader = DataLoader(TensorDataset(inputs, inputs.prod(dim=1, keepdim=True).sin()), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.02), loader)

epochs_done = 0
if last := rdzv.last_checkpoint():
    accelerator.load_state(str(last))
    epochs_done = int((last / "epochs").read_text())

for epoch in range(epochs_done + 1, 1 + (int(sys.argv[1]) if sys.argv[1:] else 20)):
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(loss := nn.functional.mse_loss(model(x), y))
        optimizer.step()
    accelerator.save_state(str(CHECKPOINT))
    (CHECKPOINT / "epochs").write_text(str(epoch))
    rdzv.keep_checkpoint(CHECKPOINT)
    print(f"Epoch {epoch} on {accelerator.num_processes}: loss {loss:.4f}")
accelerator.end_training()
