"""Tasks with almost no compute, so that a step's time is all the host's own work or a sleep."""

import os
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset

from bench.loops.common import note_start

FEATURES, CLASSES = 16, 4
SAMPLES = 168 * 512  # whole batches, of each size that is measured


class Rows(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, size: int) -> None:
        self.inputs = torch.randn(size, FEATURES, generator=torch.Generator().manual_seed(0))
        self.labels = self.inputs[:, :CLASSES].argmax(1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.labels[index]


class Tiny:
    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES))

    def build_data(self) -> tuple[Dataset[Any], None]:
        return Rows(SAMPLES), None

    def loss(self, model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        inputs, labels = batch
        return functional.cross_entropy(model(inputs), labels), {}


class TinyOnTensors(Tiny):
    def build_data(self) -> tuple[Dataset[Any], None]:
        rows = Rows(SAMPLES)
        return TensorDataset(rows.inputs, rows.labels), None


class Deep(Tiny):
    def build_model(self) -> nn.Module:
        blocks = (nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.BatchNorm1d(FEATURES), nn.ReLU()) for _ in range(100))
        return nn.Sequential(*blocks, nn.Linear(FEATURES, CLASSES))


class Sleeping(Tiny):
    """Each sample takes SAMPLE_SECONDS."""

    def loss(self, model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        note_start()
        time.sleep(len(batch[0]) * float(os.environ["SAMPLE_SECONDS"]))
        return super().loss(model, batch)
