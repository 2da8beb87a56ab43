"""A plain script that shards its model with torch's own engines, made elastic with `rdzv.Team`. On each node:

torchrun --rdzv_backend=etcd --rdzv_endpoint=MAC_IP:2379 --nnodes=1:8 examples/own_team.py fsdp

The other choice is `tensor`.
"""

import argparse

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rdzv

parser = argparse.ArgumentParser()
parser.add_argument("mode", choices=["fsdp", "tensor"])
mode, device = parser.parse_args().mode, rdzv.pick_device("auto")


def build_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 48), nn.Tanh(), nn.Linear(48, 2))


def job(team: rdzv.Team) -> None:
    """Called for each set of workers. torch's default process group is the team."""
    model, mesh = build_model(), team.mesh()
    if mode == "fsdp":
        sharded = fully_shard(model, mesh=mesh)
        sharded.set_gradient_divide_factor(1.0)  # FSDP must sum the gradients, as commit takes the mean
        sharded.set_force_sum_reduction_for_comms(True)
    else:
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for step in team.steps({"model": model, "optimizer": optimizer}, same_samples=mode == "tensor"):
        torch.manual_seed(step.number)
        inputs = torch.randn(32, 2).to(device)
        if mode == "fsdp":
            inputs = inputs[team.rank :: team.size]
        step.backward(nn.functional.mse_loss(model(inputs), inputs.sin()), weight=len(inputs))
        if step.commit():
            optimizer.step()
            if step.number % 10 == 0:
                rdzv.say(f"step {step.number}  loss {step.metrics['loss']:.4f}")


with rdzv.Team(build_model(), rdzv.Settings(name=f"own-{mode}", steps=30), device) as team:
    team.work(job)
