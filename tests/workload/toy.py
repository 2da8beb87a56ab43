"""A small task with everything awkward in it: dropout, augmentation, and tied, frozen and unused parameters."""

import random

import numpy as np
import torch
from torch import nn

from tests.workload import controls


class Model(nn.Module):
    def __init__(self, dropout, batch_norm, ballast, portable=False):
        super().__init__()
        self.frozen = nn.Linear(6, 12).requires_grad_(False)
        self.norm = nn.BatchNorm1d(12) if batch_norm else nn.LayerNorm(12)
        self.first = nn.Linear(12, 12)
        self.second = nn.Linear(12, 12)
        self.second.weight = self.first.weight
        self.dropout = nn.Dropout(dropout)
        self.rare = nn.Linear(12, 12)  # gets a gradient from a few samples only
        self.unused = nn.Parameter(torch.ones(ballast))
        # Only the first save sends what is unused. With its optimizer state, this makes every save large.
        self.busy = nn.Parameter(torch.ones(ballast // 4)) if ballast > 5 else None
        self.head = nn.Linear(12, 3)
        self.register_buffer("scale", torch.linspace(0.5, 1.5, 12))
        if portable:  # torch's builds for Windows and Linux differ in the last bit of fp32 first weights
            for tensor in self.state_dict().values():
                tensor.copy_(tensor.bfloat16())

    def forward(self, x, is_rare):
        x = self.dropout(self.first(self.norm(self.frozen(x)) * self.scale).tanh())
        if is_rare.any():
            x = x + self.rare(x) * is_rare[:, None]
        logits = self.head(self.second(x).tanh())
        return logits if self.busy is None else logits * self.busy.mean()


class Points(torch.utils.data.Dataset):
    def __init__(self, size, seed, noise):
        generator = np.random.RandomState(seed)
        self.inputs = generator.randn(size, 6)
        self.noise = noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        x = self.inputs[index]
        jitter = self.noise * (torch.rand(6) + random.random() + np.random.rand())
        return {"x": torch.tensor(x).float() + jitter, "y": int(x[:3].argmax()), "is_rare": index % 37 == 0}


class Toy:
    def __init__(self, dropout=0.2, batch_norm=False, ballast=5, samples=101, validation=23, portable=False):
        self.model_arguments = dropout, batch_norm, ballast, portable
        self.samples, self.validation = samples, validation
        controls.install()

    def build_model(self):
        return Model(*self.model_arguments)

    def build_data(self):
        seed = int(controls.read("data-seed") or 1)
        return Points(self.samples, seed, noise=0.05), Points(self.validation, 2, noise=0) if self.validation else None

    def loss(self, model, batch):
        controls.in_user_code(model)
        logits = model(batch["x"], batch["is_rare"])
        accuracy = (logits.argmax(1) == batch["y"]).double().mean()
        return nn.functional.cross_entropy(logits, batch["y"]), {"accuracy": accuracy}
