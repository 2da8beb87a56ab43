"""Prints the time and the peak memory after each update of any optimizer."""

import re
import time
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def meter_updates() -> None:
    def tell(*_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
        print("METER", time.time(), peak, flush=True)

    register_optimizer_step_post_hook(tell)
