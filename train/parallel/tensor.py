"""`parallel=tensor`: the workers share each matrix product, and all work on every micro-batch."""

from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

import rdzv
from train.loader import Loader
from train.parallel.blueprint import Blueprint
from train.parallel.engine import Compute, CuttingEngine
from train.preparation import Preparation


class TensorParallel(CuttingEngine):
    def __init__(self, prepared: Preparation, blueprint: Blueprint) -> None:
        super().__init__(prepared, blueprint)
        if not (plan := self.task.tensor_plan(blueprint.model)):
            raise self.refusal("the task has no method tensor_plan, which says how to cut its layers.")
        for pattern in plan:
            if not any(fnmatchcase(name, pattern) for name, _ in blueprint.model.named_modules()):
                raise self.refusal(f"tensor_plan names {pattern}, which is no module of the model.")

    def must_match(self) -> dict[str, str]:
        """Each worker computes the uncut layers, and their dropout, for itself. Unlike cards would disagree."""
        device = self.hardware.device
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        return {"the device (parallel=tensor needs like ones)": f"{card} in {self.hardware.precision}"}

    def divide(self, team: rdzv.Team) -> tuple[nn.Module, Compute]:
        mesh, device = self.mesh(team), self.hardware.device
        if team.nodes > 1:
            rdzv.say("parallel=tensor waits for the link in every layer. Between PCs, parallel=pipeline is far faster.")
        model = self.blueprint.copy(lambda each: each if isinstance(each, nn.Parameter) else each.to(device, copy=True))
        with self.blueprint.on_disk:
            parallelize_module(model, mesh, dict(self.task.tensor_plan(model)), src_data_rank=None)
            for name, parameter in list(model.named_parameters()):
                if not isinstance(parameter, DTensor):
                    parameter.data = parameter.to(device, copy=True)
                else:  # an uncut one may still lie in the blueprint, which training must not change
                    owner, _, key = name.rpartition(".")
                    setattr(model.get_submodule(owner), key, nn.Parameter(parameter.clone(), parameter.requires_grad))
        return model, partial(self._compute, model, team.rank == 0)

    def _compute(self, model: nn.Module, counts: bool, step: rdzv.Step, loader: Loader) -> None:
        for batch, weight, _ in loader.micro_batches(step, rdzv.Share()):
            if weight:
                self.backward(step, model, batch, weight, counts)
