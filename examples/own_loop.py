"""A plain training script, without Hydra, made elastic with `rdzv.Replica`. Run it alone, or on each node:

torchrun --rdzv_backend=etcd --rdzv_endpoint=MAC_IP:2379 --nnodes=1:8 examples/own_loop.py
"""

import torch
from torch import nn

import rdzv

STEPS, MICRO_BATCHES, LEARNING_RATE = 500, 4, 0.01

torch.manual_seed(0)
inputs = torch.rand(4096, 2) * 4 - 2
targets = inputs.prod(dim=1, keepdim=True).sin()
model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)

settings = rdzv.Settings(name="own-loop", steps=STEPS, fixed={"lr": LEARNING_RATE})
with rdzv.Replica({"model": model, "optimizer": optimizer}, settings) as replica:
    for step in replica.steps():  # repeats a step that a fault interrupted
        for piece in (mine := step.share(MICRO_BATCHES)):  # this worker's part of the batch
            torch.manual_seed(step.number * MICRO_BATCHES + piece)  # the same draw on any worker
            rows = torch.randint(len(inputs), (32,))
            loss = nn.functional.mse_loss(model(inputs[rows]), targets[rows])
            step.backward(loss, weight=len(rows), last=piece == mine[-1])
        if step.commit():  # the sum has arrived
            # From the step's number, so that a run resumed with more STEPS follows the new length.
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - (step.number - 1) / STEPS)
            optimizer.step()

print(f"Mean squared error: {nn.functional.mse_loss(model(inputs), targets).item():.4f}")
