"""What is slow only the first time is done before joining, so that the other nodes need not wait for it."""

import torch
from torch import nn

from train.preparation.run_setup import RunSetup


def warm_up(model: nn.Module, setup: RunSetup) -> None:
    """Run one pass of each kind, and leave the model as it was."""
    task, hardware = setup.task, setup.hardware
    if hardware.device.type == "cpu" and not hardware.compiles:
        return
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    with hardware.autocast():
        loss, _ = task.loss(model.train(), setup.loader.any_batch())
    loss.backward()
    model.zero_grad()
    with torch.no_grad():
        if setup.validation_loader:
            with hardware.autocast():
                task.loss(model.eval(), setup.validation_loader.any_batch())
        for name, before in buffers.items():
            if (now := model.get_buffer(name)).shape == before.shape:  # else it is a cache that has grown
                now.copy_(before)
