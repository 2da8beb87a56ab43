"""A tiny task that draws on no global random state, which threads would share, and what a plain loop makes of it."""

import torch
from torch import nn

from tests.workload.job import Result

PIECES = 4
EVALUATE_EVERY = 10


def build():
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 12)).double()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3, generator=generator)
    return model, torch.optim.AdamW(model.parameters(), lr=0.02)


def loss_of(model, step, piece):
    """Step 0 is the validation set."""
    inputs = torch.randn(8, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(PIECES * step + piece))
    return nn.functional.mse_loss(model(inputs), inputs.repeat(1, 2) / 2)


def plain_result(steps):
    (model, optimizer), losses = build(), []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = sum(loss_of(model, step, piece) for piece in range(PIECES)) / PIECES
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    validation = sum(loss_of(model, 0, piece).item() for piece in range(PIECES)) / PIECES
    return Result(model.state_dict(), losses, {"loss": validation})
