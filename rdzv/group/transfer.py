"""Sending named tensors from one worker to the others. The receivers need not know their shapes."""

import json
from typing import Any

import torch

from rdzv.group.base import Group


def broadcast_tensors(
    group: Group, source: int, tensors: dict[str, torch.Tensor] | None, extra: Any = None
) -> tuple[dict[str, torch.Tensor], Any]:
    """The source's tensors and JSON `extra`, in new host memory, so that a broken transfer spoils nothing."""
    header = b""
    if tensors is not None:
        layout = [(name, str(tensor.dtype).removeprefix("torch."), tensor.shape) for name, tensor in tensors.items()]
        header = json.dumps([layout, extra]).encode()
    length = _broadcast(group, source, torch.tensor([len(header)]))
    text = torch.frombuffer(bytearray(header or int(length)), dtype=torch.uint8)
    layout, extra = json.loads(_broadcast(group, source, text).numpy().tobytes())

    received = {}
    for dtype_name in dict.fromkeys(dtype for _, dtype, _ in layout):
        shapes = {name: torch.Size(shape) for name, dtype, shape in layout if dtype == dtype_name}
        sizes = [shape.numel() for shape in shapes.values()]
        flat = torch.empty(sum(sizes), dtype=getattr(torch, dtype_name))
        for (name, shape), part in zip(shapes.items(), flat.split(sizes), strict=True):
            received[name] = part.view(shape)
            if tensors is not None:
                received[name].copy_(tensors[name].detach())
        if flat.numel():
            group.start_broadcast(flat.view(torch.uint8), source)
    group.wait()
    return received, extra


def _broadcast(group: Group, source: int, tensor: torch.Tensor) -> torch.Tensor:
    group.start_broadcast(tensor, source)
    group.wait()
    return tensor
