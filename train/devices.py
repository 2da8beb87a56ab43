"""What this worker computes on. All of it may differ from node to node."""

import copy
import os
from collections.abc import Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

import rdzv
from train.config import Precision, TrainerConfig

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: Precision
    loader_workers: int

    @staticmethod
    def choose(config: TrainerConfig) -> "Hardware":
        device = _device(config.device, config.precision)
        precision = _best_precision(device) if config.precision == "auto" else config.precision
        # On a CPU, loaders would only take cores from the training.
        workers = (0 if device.type == "cpu" else 2) if config.loader_workers is None else config.loader_workers
        return Hardware(device, precision, workers)

    def __str__(self) -> str:
        name = f" ({torch.cuda.get_device_name(self.device)})" if self.device.type == "cuda" else ""
        return f"{self.device}{name} in {self.precision}"

    def place(self, model: nn.Module) -> nn.Module:
        return (model.double() if self.precision == "fp64" else model).to(self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self.precision)
        return torch.autocast(self.device.type, dtype) if dtype else nullcontext()

    def move(self, batch: Any) -> Any:
        if isinstance(batch, torch.Tensor):
            dtype = torch.float64 if self.precision == "fp64" and batch.is_floating_point() else None
            return batch.to(self.device, dtype, non_blocking=self.device.type == "cuda")
        if isinstance(batch, PackedSequence):
            data, sizes, *orders = batch
            return PackedSequence(self.move(data), sizes, *map(self.move, orders))  # sizes must stay on the CPU
        if isinstance(batch, Mapping):
            moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
            moved.update({key: self.move(value) for key, value in batch.items()})
            return moved
        if isinstance(batch, list | tuple):
            items = map(self.move, batch)
            return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
        if is_dataclass(batch) and not isinstance(batch, type):
            return replace(batch, **{f.name: self.move(getattr(batch, f.name)) for f in fields(batch) if f.init})
        return batch.to(self.device) if hasattr(batch, "to") else batch


def _device(name: str, precision: Precision) -> torch.device:
    if name == "auto":
        has_mps = torch.backends.mps.is_available() and precision != "fp64"
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % max(1, torch.cuda.device_count()))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise rdzv.RdzvError(
            f"trainer.device={name} does not work here: {str(error).splitlines()[0]}\n"
            "Use auto, cpu, cuda, cuda:N or mps."
        ) from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _best_precision(device: torch.device) -> Precision:
    if device.type != "cuda":
        return "fp32"
    # RTX 20-series cards only emulate bf16, and older ones have no fast fp16 either.
    major, _ = torch.cuda.get_device_capability(device)
    return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
