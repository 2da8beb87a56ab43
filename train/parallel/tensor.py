"""`parallel=tensor`: the workers share each matrix product, and all work on every micro-batch."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

import rdzv
from train.parallel.sharded import DoesNotFit, DTensorStrategy
from train.parallel.strategy import MicroBatches
from train.preparation.run_setup import AnyLoader, RunSetup


class TensorParallel(DTensorStrategy):
    same_samples = True

    def __init__(self, setup: RunSetup) -> None:
        super().__init__(setup)
        if not (plan := self.task.tensor_plan(self.whole_model)):
            raise self.refusal("the task has no method tensor_plan, which says how to shard its layers.")
        for pattern in plan:
            if not list(_matching(self.whole_model, pattern)):
                raise self.refusal(
                    f"tensor_plan names {pattern}, which is no module. A * stands for one part of a name."
                )
        self._meta_batch = tree_map_only(Tensor, lambda each: each.to("meta"), setup.loader.any_batch())
        self._runs_on_meta = not self._error_on_meta(self.offloaded.copy(lambda each: each.to("meta")))

    def must_match(self) -> dict[str, str]:
        """Each worker computes the unsharded layers, and their dropout, for itself. Different GPUs would disagree."""
        device = self.hardware.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        return {"the device (parallel=tensor needs like ones)": f"{name} in {self.hardware.precision}"}

    def shard(self, team: rdzv.Team) -> tuple[nn.Module, None]:
        mesh, device = team.mesh(), self.hardware.device
        self._try_on_meta(team, mesh)
        if team.nodes > 1:
            rdzv.say("parallel=tensor waits for the link in every layer. Between PCs, parallel=pipeline is faster.")
        model = self.offloaded.copy(lambda each: each if isinstance(each, nn.Parameter) else each.to(device, copy=True))
        with self.offloaded.on_disk:
            self._apply_plan(model, mesh, device)
        return model, None

    def micro_batches(self, model: nn.Module, step: rdzv.Step, loader: AnyLoader) -> MicroBatches:
        return ((batch, weight, last) for batch, weight, last in loader.micro_batches(step, rdzv.Share()) if weight)

    def _try_on_meta(self, team: rdzv.Team, mesh: DeviceMesh) -> None:
        """The meta device takes no memory, and waits for no peer."""
        meta_model = self.offloaded.copy(lambda each: each.to("meta"))
        self._apply_plan(meta_model, mesh, torch.device("meta"))
        self.require_room(team, self.training_bytes(meta_model.parameters()))
        own_error = self._error_on_meta(meta_model) if self._runs_on_meta else ""
        if errors := [error for error in team.gather(own_error) if error]:
            raise DoesNotFit(
                f"The task's tensor_plan does not work on {team.size} workers: {errors[0]}\n"
                "Use a number of workers that divides the model's heads and widths."
            )

    def _error_on_meta(self, meta_model: nn.Module) -> str:
        try:
            self.task.loss(meta_model, self._meta_batch)
        except Exception as error:  # the model's own code may raise anything
            return str(error).strip().partition("\n")[0][:300] or repr(error)
        return ""

    def _apply_plan(self, model: nn.Module, mesh: DeviceMesh, device: torch.device) -> None:
        ties: dict[int, list[str]] = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            ties[id(parameter)].append(name)
        for pattern, style in self.task.tensor_plan(model).items():
            for module in _matching(model, pattern):
                own_style = copy.copy(style)
                if isinstance(style, ColwiseParallel) and getattr(module, "out_features", 0) % mesh.size():
                    own_style.use_local_output = False  # the next layer would take plain shards to be equal in size
                parallelize_module(module, mesh, own_style, src_data_rank=None)

        for names in ties.values():
            tied = [model.get_parameter(name) for name in names]
            if len({getattr(each, "placements", None) for each in tied}) > 1:
                raise self.refusal(
                    f"{' and '.join(names)} are tied, so tensor_plan must shard them alike, or not at all."
                )
            content = tied[0].detach() if isinstance(tied[0], DTensor) else tied[0].detach().to(device)
            if self.offloaded.on_disk.holds(content.to_local() if isinstance(content, DTensor) else content):
                content = content.clone()  # or training would change the first weights
            parameter = nn.Parameter(content, tied[0].requires_grad)
            for owner, _, key in (name.rpartition(".") for name in names):
                setattr(model.get_submodule(owner), key, parameter)


def _matching(model: nn.Module, pattern: str) -> Iterator[nn.Module]:
    parts = pattern.split(".")
    for name, module in list(model.named_modules()):
        if name and len(own := name.split(".")) == len(parts) and all(map(fnmatchcase, own, parts)):
            yield module
