"""This machine's memory and GPUs, as they are now."""

from contextlib import suppress
from functools import cache
from typing import Any

import psutil
import pynvml

from rdzv.membership.records import Member
from rdzv.membership.status import Gpu, Machine


def read_machine(me: Member) -> Machine:
    memory = psutil.virtual_memory()
    return Machine(
        name=me.name,
        address=me.address,
        system=me.place.system,
        memory_used_mb=(memory.total - memory.available) >> 20,
        memory_mb=memory.total >> 20,
        gpus=[_read_gpu(handle) for handle in _gpu_handles()],
    )


@cache
def _gpu_handles() -> list[Any]:
    """Empty without NVIDIA's driver. NVML makes no CUDA context, so it takes no GPU memory from the workers."""
    handles = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # a container may be allowed only some of them
                handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    return handles


def _read_gpu(handle: Any) -> Gpu:
    """A driver may refuse any one of these."""
    name, used_mb, total_mb, celsius = "NVIDIA GPU", None, None, None
    with suppress(pynvml.NVMLError, UnicodeDecodeError):  # the driver's bytes need not be UTF-8
        name = pynvml.nvmlDeviceGetName(handle)
    with suppress(pynvml.NVMLError):
        # Version 1 counts what the driver reserves as used, which nvidia-smi does not.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        used_mb, total_mb = memory.used >> 20, memory.total >> 20
    with suppress(pynvml.NVMLError):
        celsius = pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)
    return Gpu(name=name, memory_used_mb=used_mb, memory_mb=total_mb, celsius=celsius)
