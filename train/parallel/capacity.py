"""How much a worker can hold, and how fast it computes."""

import math
import os
import socket
import time
from typing import NamedTuple

import psutil
import torch

from train.hardware.devices import Hardware

TIMING_SECONDS = 0.2


class Capacity(NamedTuple):
    name: str
    memory: float  # in bytes
    speed: float  # in operations a second


def measure_capacity(hardware: Hardware, memory_gb: float | None) -> Capacity:
    workers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    name = socket.gethostname() + (f"/{os.environ['LOCAL_RANK']}" if workers > 1 else "")
    if hardware.device.type == "cuda":
        free, total = torch.cuda.mem_get_info(hardware.device)
        cap = total * torch.cuda.get_per_process_memory_fraction(hardware.device)
        memory = min(free / math.ceil(workers / torch.cuda.device_count()), cap)
    else:
        memory = psutil.virtual_memory().available / workers
    return Capacity(name, memory_gb * 1e9 if memory_gb else memory, _speed(hardware))


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB"


def _speed(hardware: Hardware) -> float:
    """Times some matrix products. The fastest one counts, since other programs disturbed it the least."""
    width = 256 if hardware.device.type == "cpu" else 2048
    matrix = torch.ones(width, width, dtype=hardware.float_dtype, device=hardware.device)
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < TIMING_SECONDS:
        started = time.perf_counter()
        with hardware.autocast():
            (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * width**3 / min(times)
