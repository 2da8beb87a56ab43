"""Finding the device that a worker computes on, and reading results from it."""

import math
import os
import platform
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.installation import why_no_cuda

HEADROOM_BYTES = 384 << 20  # for what CUDA and the desktop take later, outside torch's allocator


def pick_device(name: str = "auto") -> torch.device:
    """This worker's CUDA GPU, or else MPS, or else the CPU. It becomes the current device.

    Says how to fix a torch that cannot use the PC's NVIDIA GPU. `name` may also be `cpu`, `cuda`, `cuda:N` or `mps`.
    """
    if name == "auto":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's own warning about an old driver names no fix
            name = "cuda" if torch.cuda.is_available() else "mps" if _has_mps() else "cpu"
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
            indices = usable_gpus() or [0]  # if none is, trying one shows why
            device = torch.device("cuda", indices[int(os.environ.get("LOCAL_RANK", 0)) % len(indices)])
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        why = None
        if device.type == "cuda" and not device.index:
            why = why_no_cuda(torch.version.cuda) or "No NVIDIA driver was found. Without a GPU, use auto."
        problem = f"The device {name} does not work here: {str(error).splitlines()[0]}"
        raise RdzvError(f"{problem}\n{why or 'auto picks one that does.'}") from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
        _avoid_c_compiler()
        if _driver_spills():
            _cap_memory(device)
    return device


def _has_mps() -> bool:
    """A virtual Mac, such as one of GitHub's runners, lists an MPS that cannot allocate."""
    try:
        return torch.backends.mps.is_available() and torch.ones(1, device="mps").item() == 1
    except RuntimeError:
        return False


def usable_gpus() -> list[int]:
    """The indices of the GPUs that this build of torch has kernels for."""
    kernels = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))

    def is_usable(index: int) -> bool:
        gpu = torch.cuda.get_device_capability(index)
        # Machine code (sm) runs within its major version. The driver compiles PTX (compute) for any later GPU.
        return not kernels or any(
            gpu >= (int(major), int(minor)) and (kind == "compute" or gpu[0] == int(major))
            for kind, major, minor in kernels
        )

    return list(filter(is_usable, range(torch.cuda.device_count()))) if torch.cuda.is_available() else []


def _avoid_c_compiler() -> None:
    """torch 2.13 gives some eager `bmm` calls to Triton, which needs a C compiler and Python's headers.

    cuBLAS does them again after this. `torch.compile` keeps Triton.
    """
    if overrides := getattr(torch.backends, "python_native", None):
        overrides.triton.disable()


def _driver_spills() -> bool:
    """Windows' driver, which also serves WSL2, moves what does not fit into host memory. Training then crawls."""
    return platform.system() == "Windows" or "microsoft" in platform.release().lower()


def _cap_memory(device: torch.device) -> None:
    if torch.cuda.get_per_process_memory_fraction(device) < 1:
        return  # the user's choice, or ours from an earlier call
    free, total = torch.cuda.mem_get_info(device)
    sharers = math.ceil(int(os.environ.get("LOCAL_WORLD_SIZE", 1)) / max(1, len(usable_gpus())))
    room = min(free + torch.cuda.memory_reserved(device), total / sharers)
    torch.cuda.set_per_process_memory_fraction(max(room - HEADROOM_BYTES, room / 2) / total, device)


def read_numbers(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """The values of tensors of one element. It waits for a device once for each type, not for each tensor."""
    if len(tensors) == 1 or all(tensor.is_cpu for tensor in tensors):
        return [tensor.item() for tensor in tensors]
    alike: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        alike[tensor.device, tensor.dtype].append(index)
    values: dict[int, Any] = {}
    for indices in alike.values():
        stacked = torch.stack([tensors[index].reshape(()) for index in indices])
        values.update(zip(indices, stacked.cpu().tolist(), strict=True))
    return [values[index] for index in range(len(tensors))]


def copy_tensors(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """As `copy_` for each pair, but a GPU runs one kernel for each type, not for each tensor."""
    alike: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        some_targets, some_sources = alike[target.dtype, source.dtype, type(source), source.device]
        some_targets.append(target)
        some_sources.append(source)
    for some_targets, some_sources in alike.values():
        torch._foreach_copy_(some_targets, some_sources)
