"""A small regression task to vary, and a plain PyTorch loop over it. Nothing draws random numbers within a step."""

import torch
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import rdzv
from tests.workload.checker import newest


def table(rows, seed):
    inputs = torch.randn(rows, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, :1] - inputs[:, 1:2] * inputs[:, 2:3]).tanh())


class Regression:
    def build_model(self):
        return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 1))

    def build_data(self):
        return table(150, seed=1), table(41, seed=2)

    def loss(self, model, batch):
        inputs, targets = batch
        return nn.functional.mse_loss(model(inputs), targets), {}


def first_model(task):
    torch.manual_seed(0)
    return task.build_model().double()


def batches(dataset, steps=12, global_batch=32, without=()):
    """Each step's whole batch. It shares only the order with the product."""
    order = rdzv.Order(len(dataset), global_batch, global_batch, seed=0)
    for step in range(1, steps + 1):
        yield default_collate([dataset[index] for index in order.pieces(step)[0].indices if index not in without])


def plain_loop(task, each_batch):
    """With the default optimizer and clipping. Gives the model after each step."""
    model = first_model(task)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, weight_decay=0.01)
    for batch in each_batch:
        optimizer.zero_grad()
        task.loss(model.train(), batch)[0].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield model


def assert_ends_as(run_folder, model):
    torch.testing.assert_close(newest(run_folder)[1], dict(model.state_dict()), rtol=0, atol=1e-9)
