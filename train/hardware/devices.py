"""What this worker computes on. All of it may differ from node to node."""

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import rdzv
from train.config import Precision, TrainerConfig

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The TU116 and TU117 chips, which report the same capability as an RTX 20.
_WITHOUT_TENSOR_CORES = re.compile(r"GTX|\bMX ?\d|\bT\d{3,4}\b")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: Precision
    loader_workers: int
    compiles: bool = False

    @staticmethod
    def choose(config: TrainerConfig) -> "Hardware":
        device = _device(config.device, config.precision)
        precision = best_precision(device) if config.precision == "auto" else config.precision
        # On a CPU, loaders would only take cores from the training.
        workers = (0 if device.type == "cpu" else 2) if config.loader_workers is None else config.loader_workers
        if device.type == "cuda":
            torch.set_float32_matmul_precision("high" if config.tf32 else "highest")
            torch.backends.cudnn.allow_tf32 = config.tf32
        return Hardware(device, precision, workers, config.compile and _can_compile(device))

    def __str__(self) -> str:
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        compiled = ", compiled" if self.compiles else ""
        return f"{self.device}{name} in {self.precision}{compiled}"

    @property
    def float_dtype(self) -> torch.dtype | None:
        """What floating-point inputs are converted to. None: they stay as they are."""
        return torch.float64 if self.precision == "fp64" else None

    def place(self, model: nn.Module) -> nn.Module:
        model = (model.double() if self.precision == "fp64" else model).to(self.device)
        if self.compiles:
            # With torch's usual random numbers, dropout is the same on nodes that compile and nodes that do not.
            model.compile(options={"fallback_random": True})
        return model

    def uncompiled(self) -> AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager") if self.compiles else nullcontext()

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self.precision)
        return torch.autocast(self.device.type, dtype) if dtype else nullcontext()


def _device(name: str, precision: Precision) -> torch.device:
    try:
        device = rdzv.pick_device(name)
    except rdzv.RdzvError as error:
        raise rdzv.RdzvError(f"trainer.device={name}: {error}") from error
    if device.type == "mps" and precision == "fp64":
        if name != "auto":
            raise rdzv.RdzvError("trainer.precision=fp64: MPS has no fp64. Add trainer.device=cpu.")
        return torch.device("cpu")
    return device


def best_precision(device: torch.device) -> Precision:
    if device.type != "cuda":
        return "fp32"
    capability = torch.cuda.get_device_capability(device)
    if capability >= (8, 0):  # not is_bf16_supported(), which counts the slow emulation on older GPUs
        return "bf16"
    has_tensor_cores = capability >= (7, 0) and not _WITHOUT_TENSOR_CORES.search(torch.cuda.get_device_name(device))
    return "fp16" if has_tensor_cores else "fp32"  # without them, fp16 is the slower one


def _can_compile(device: torch.device) -> bool:
    """It takes Triton for a GPU and a C++ compiler for a CPU, and Windows comes with neither."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # each missing tool has its own
        rdzv.say(f"Training without torch.compile, which does not work here: {str(error).strip().splitlines()[0]}")
        return False
    return True
