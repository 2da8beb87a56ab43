"""Finding the device that a worker computes on, and reading results from it."""

import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from rdzv.console import say
from rdzv.errors import RdzvError
from rdzv.installation import why_no_cuda


def pick_device(name: str = "auto") -> torch.device:
    """This worker's CUDA card, or else MPS, or else the CPU. It becomes the current device.

    Says how to mend a torch that cannot use the PC's NVIDIA card. `name` may also be `cpu`, `cuda`, `cuda:N` or `mps`.
    """
    if name == "auto":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's own word on an old driver names no fix
            name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        is_first = os.environ.get("LOCAL_RANK", "0") == "0"
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if name == "cpu" and is_first and not is_hidden and (why := why_no_cuda(torch.version.cuda)):
            say(f"Warning: training on the CPU. {why}")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise RdzvError(f"There is no device called {name!r}. Use auto, cpu, cuda, cuda:N or mps.") from error
    try:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % max(1, torch.cuda.device_count()))
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        why = None
        if device.type == "cuda" and not device.index:
            why = why_no_cuda(torch.version.cuda) or "No NVIDIA driver was found. Without a card, use auto."
        problem = f"The device {name} does not work here: {str(error).splitlines()[0]}"
        raise RdzvError(f"{problem}\n{why or 'auto picks one that does.'}") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def read_numbers(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """The values of tensors with no dimension. It waits for a device once for each type, not for each tensor."""
    alike: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tensor.device, tensor.dtype].append(index)
    values: dict[int, Any] = {}
    for indices in alike.values():
        values.update(zip(indices, torch.stack([tensors[index] for index in indices]).cpu().tolist(), strict=True))
    return [values[index] for index in range(len(tensors))]
