"""`parallel=tensor`: the workers share each matrix product, and all work on every micro-batch."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

import rdzv
from train.parallel.blueprint import Blueprint
from train.parallel.engine import Compute, CuttingEngine, DoesNotFit
from train.preparation import Preparation


class TensorParallel(CuttingEngine):
    same_samples = True

    def __init__(self, prepared: Preparation, blueprint: Blueprint) -> None:
        super().__init__(prepared, blueprint)
        if not (plan := self.task.tensor_plan(blueprint.model)):
            raise self.refusal("the task has no method tensor_plan, which says how to cut its layers.")
        for pattern in plan:
            if not list(_matching(blueprint.model, pattern)):
                raise self.refusal(
                    f"tensor_plan names {pattern}, which is no module. A * stands for one part of a name."
                )
        self._meta_batch = tree_map_only(Tensor, lambda each: each.to("meta"), prepared.loader.any_batch())
        self._runs_on_meta = not self._trouble_on_meta(blueprint.copy(lambda each: each.to("meta")))

    def must_match(self) -> dict[str, str]:
        """Each worker computes the uncut layers, and their dropout, for itself. Unlike cards would disagree."""
        device = self.hardware.device
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        return {"the device (parallel=tensor needs like ones)": f"{card} in {self.hardware.precision}"}

    def divide(self, team: rdzv.Team) -> tuple[nn.Module, Compute]:
        mesh, device = team.mesh(), self.hardware.device
        self._rehearse(team, mesh)
        if team.nodes > 1:
            rdzv.say("parallel=tensor waits for the link in every layer. Between PCs, parallel=pipeline is faster.")
        model = self.blueprint.copy(lambda each: each if isinstance(each, nn.Parameter) else each.to(device, copy=True))
        with self.blueprint.on_disk:
            self._cut(model, mesh, device)
        return model, partial(self._compute, model)

    def _rehearse(self, team: rdzv.Team, mesh: DeviceMesh) -> None:
        """On the meta device, which takes no memory and waits for no peer."""
        skeleton = self.blueprint.copy(lambda each: each.to("meta"))
        self._cut(skeleton, mesh, torch.device("meta"))
        self.require_room(team, self.training_bytes(skeleton.parameters()))
        for trouble in filter(None, team.gather(self._runs_on_meta and self._trouble_on_meta(skeleton))):
            raise DoesNotFit(
                f"The task's tensor_plan does not work on {team.size} workers: {trouble}\n"
                "Use a number of workers that divides the model's heads and widths."
            )

    def _trouble_on_meta(self, skeleton: nn.Module) -> str:
        try:
            self.task.loss(skeleton, self._meta_batch)
        except Exception as error:  # the model's own code may raise anything
            return str(error).strip().partition("\n")[0][:300] or repr(error)
        return ""

    def _cut(self, model: nn.Module, mesh: DeviceMesh, device: torch.device) -> None:
        ties: dict[int, list[str]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            ties[id(parameter)].append(name)
        for pattern, style in self.task.tensor_plan(model).items():
            for module in _matching(model, pattern):
                own_style = copy.copy(style)
                if isinstance(style, ColwiseParallel) and getattr(module, "out_features", 0) % mesh.size():
                    own_style.use_local_output = False  # from plain pieces, the next layer would take them for equal
                parallelize_module(module, mesh, own_style, src_data_rank=None)

        for names in ties.values():
            tied = [model.get_parameter(name) for name in names]
            if len({getattr(each, "placements", None) for each in tied}) > 1:
                raise self.refusal(
                    f"{' and '.join(names)} are tied, so tensor_plan must cut them alike, or not at all."
                )
            content = tied[0].detach() if isinstance(tied[0], DTensor) else tied[0].detach().to(device)
            if self.blueprint.on_disk.holds(content.to_local() if isinstance(content, DTensor) else content):
                content = content.clone()  # or training would change the blueprint
            parameter = nn.Parameter(content, tied[0].requires_grad)
            for owner, _, key in (name.rpartition(".") for name in names):
                setattr(model.get_submodule(owner), key, parameter)

    def _compute(self, model: nn.Module, step: rdzv.Step, loader: rdzv.Loader) -> None:
        for batch, weight, _ in loader.micro_batches(step, rdzv.Share()):
            if weight:
                self.backward(step, model, batch, weight)


def _matching(model: nn.Module, pattern: str) -> Iterator[nn.Module]:
    parts = pattern.split(".")
    for name, module in list(model.named_modules()):
        if name and len(own := name.split(".")) == len(parts) and all(map(fnmatchcase, own, parts)):
            yield module
