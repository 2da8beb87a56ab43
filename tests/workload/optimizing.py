"""Tasks for the tests of optimizers, and one step of a plain PyTorch loop."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.workload.checker import curves
from tests.workload.ordinary import Regression, batches, table

RUN = Path("outputs/runs/it")


class Deep(Regression):
    def build_model(self):
        return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 1))

    def tensor_plan(self, model):
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

        return {"0": ColwiseParallel(), "2": RowwiseParallel()}


class OtherData(Deep):
    def build_data(self):
        return table(99, seed=7), table(20, seed=8)


class Lookups(Regression):
    """Half of the samples have no loss, so some rows are used although their gradient is zero."""

    def build_model(self):
        return nn.Sequential(nn.EmbeddingBag(90, 4, padding_idx=0, sparse=True), nn.Linear(4, 1))

    def build_data(self):
        generator = torch.Generator().manual_seed(3)
        rows, targets = torch.randint(90, (150, 3), generator=generator), torch.randn(150, 1, generator=generator)
        data = TensorDataset(rows, 9 * targets.double())
        return data, TensorDataset(*data[:20])

    def loss(self, model, batch):
        return ((model(batch[0]) - batch[1]).square() * (batch[1] > 0)).mean(), {}


def adamw(parameters, lr=0.002):
    return torch.optim.AdamW(parameters, lr=lr, weight_decay=0.01)


def plain_steps(task, model, *optimizers, steps=12, clip_norm=1.0):
    """After each step, gives its number and the gradient's norm."""
    for step, batch in enumerate(batches(task.build_data()[0], steps), 1):
        model.zero_grad()
        task.loss(model.train(), batch)[0].backward()
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        norm = float(torch.cat([each.to_dense().flatten() for each in gradients]).norm())
        for gradient in gradients if clip_norm else ():
            gradient.mul_(min(1, clip_norm / (norm + 1e-6)))
        for optimizer in optimizers:
            optimizer.step()
        yield step, norm


@torch.no_grad()
def validation_loss(task, model):
    return float(task.loss(model.eval(), task.build_data()[1][:])[0])


def values(run_folder, tag):
    return [value for _, value in curves(run_folder)[tag]]


def using(group, target, **options):
    """The overrides that replace the small run's optimizer or schedule."""
    old = ["~optimizer.weight_decay"] if group == "optimizer" else ["~schedule.warmup_steps"]
    return [*old, f"{group}._target_={target}", *(f"++{group}.{key}={value}" for key, value in options.items())]
