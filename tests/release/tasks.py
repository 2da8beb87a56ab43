"""A user's own tasks. Their names are part of the stored runs' names."""

import random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn


class Noisy(torch.utils.data.Dataset):
    """Its samples have each kind of part that a fingerprint reads."""

    def __init__(self, size, raw=b"\1"):
        self.raw = raw
        self.points = np.random.randint(-8, 9, (size, 4)) / 4

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        noise = (torch.randint(4, (4,)) + random.randrange(4) + np.random.randint(4)) / 32
        extras = SimpleNamespace(name=f"point {index}", path="/data/a.png", raw=self.raw, array=self.points[index])
        return {
            "x": torch.tensor(self.points[index]) + noise,
            "y": int(self.points[index].argmax()),
            "z": [extras, 0.1],
        }


class Own:
    def __init__(self, width):
        self.width = width

    def build_model(self):
        return nn.Sequential(nn.Linear(4, self.width), nn.Tanh(), nn.Linear(self.width, 4))

    def build_data(self):
        return Noisy(21), Noisy(7)

    @staticmethod
    def collate(samples):
        return torch.stack([each["x"] for each in samples]).float(), torch.tensor([each["y"] for each in samples])

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1]), {}


class Large(Own):
    def build_data(self):
        """More samples, and more bytes, than a fingerprint reads."""
        return Noisy(5000), Noisy(20, raw=bytes(1 << 20))


draws = set()


def draw(place):
    """Whole numbers, which are the same on every system."""
    draws.add(f"{place}: {int(torch.randint(10**6, ()))} {random.randrange(10**6)} {np.random.randint(10**6)}")


class DrawingLayer(nn.Linear):
    def forward(self, x):
        if not x.is_meta and self.training == torch.is_grad_enabled():  # else it is a trial
            draw("training" if self.training else "evaluation")
        return super().forward(x)


class DrawingSamples(list):
    def __getitem__(self, index):
        draw(f"sample {super().__getitem__(index)}")
        return torch.ones(1)


class DrawingOptimizer(torch.optim.SGD):
    def step(self):
        if self.param_groups[0]["params"][0].shape == (1, 1):  # the model's, and not a trial
            draw("update")


class Drawing:
    """Notes in `draws` the random numbers that it gets at each place where the loop seeds them."""

    def __init__(self, width):
        draw("task")

    def build_model(self):
        draws.add(f"model: {int(torch.randint(10**6, ()))}")
        return nn.Sequential(DrawingLayer(1, 1), DrawingLayer(1, 1))

    def build_data(self):
        return DrawingSamples("abcde"), DrawingSamples("xyz")

    def loss(self, model, batch):
        return model(batch).mean(), {}

    def report(self, model):
        draw("report")
        return {}
