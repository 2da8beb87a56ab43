"""What is slow only the first time is done before joining, so that the other nodes need not wait for it."""

import torch
from torch import nn

import rdzv
from train.devices import Hardware
from train.task import CheckedTask


def warm_up(model: nn.Module, task: CheckedTask, loaders: list[rdzv.Loader], hardware: Hardware) -> None:
    """`loaders`: the one for training, then any for validation."""
    for loader in loaders:
        loader.start()
    if hardware.device.type == "cpu" and not hardware.compiles:
        return
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    for loader, is_training in zip(loaders, (True, False), strict=False):
        with torch.set_grad_enabled(is_training), hardware.autocast():
            loss, _ = task.loss(model.train(is_training), loader.any_batch())
        if is_training:
            loss.backward()
    model.zero_grad()
    with torch.no_grad():
        for name, before in buffers.items():
            if (now := model.get_buffer(name)).shape == before.shape:  # else it is a cache that has grown
                now.copy_(before)
