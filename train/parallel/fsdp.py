"""`parallel=fsdp`: each worker keeps a shard of every parameter, and the layers are gathered one at a time."""

import ctypes
import math
import platform
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

import rdzv
from train.parallel.sharded import DTensorStrategy
from train.parallel.strategy import MicroBatches
from train.preparation.run_setup import AnyLoader, RunSetup

M_MMAP_THRESHOLD = -3  # from malloc.h: blocks above it go back to the system when they are freed


class Fsdp(DTensorStrategy):
    def __init__(self, setup: RunSetup) -> None:
        super().__init__(setup)
        for name, parameter in self.whole_model.named_parameters():
            if not parameter.dim():
                raise self.refusal(f"the parameter {name} has no dimension to shard along. Give it the shape (1,).")
        if self.hardware.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            # Else malloc keeps the memory of every layer that was ever gathered, and nothing is saved.
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)

    def shard(self, team: rdzv.Team) -> tuple[nn.Module, None]:
        self.require_room(team, self.training_bytes(self.whole_model.parameters()) / team.size)
        model = self.offloaded.copy(lambda each: each if isinstance(each, nn.Parameter) else each.clone())
        uses, mesh = _uses(model), team.mesh()
        # A parameter that is tied to one outside its layer is left to the model as a whole.
        layers = [each for each in _layers(model) if _uses(each).items() <= uses.items()]
        names = {module: name for name, module in model.named_modules()}
        with self.offloaded.on_disk:
            for unit in [*layers, model]:
                _sum_gradients(fully_shard(unit, mesh=mesh, reshard_after_forward=True))
        for layer in layers:
            layer.register_forward_pre_hook(partial(self._require_same_layer, team, names[layer]), prepend=True)
        model.register_forward_hook(partial(self._require_same_layer, team, "the end"))
        return model, None

    def micro_batches(self, model: nn.Module, step: rdzv.Step, loader: AnyLoader) -> MicroBatches:
        """Every pass takes all workers, so one that has run out of micro-batches runs another at weight 0."""
        if step.is_evaluation:
            for buffer in model.buffers():  # as in a checkpoint, those of the first worker count
                dist.broadcast(buffer, 0)
        own = ((batch, weight) for batch, weight, _ in loader.micro_batches(step) if weight)
        passes = math.ceil(loader.pieces_in(step) / self.team.size)
        for number in range(1, passes + 1):
            batch, weight = next(own, None) or (loader.any_batch(), 0)
            yield batch, weight, number == passes

    def _require_same_layer(self, team: rdzv.Team, place: str, *_: Any) -> None:
        """Workers that gathered different layers would hang, abort, or mix the layers up."""
        if len(places := set(team.gather(place))) > 1:
            raise self.refusal(
                f"every pass must run the same layers, but the workers are at {' and '.join(sorted(places))}."
            )


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its outermost lists of modules."""
    for child in module.children():
        is_listed = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        if is_listed and not isinstance(child, nn.ModuleList | nn.ModuleDict):  # those are never called
            yield from [child] if _uses(child) else []
        else:
            yield from _layers(child)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _sum_gradients(unit: FSDPModule | Any) -> None:
    """They are weighted by their samples already, where FSDP would take a mean over the workers."""
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)
    if hasattr(unit, "set_reduce_scatter_unused_params"):  # else all workers must use the same parameters in a pass
        unit.set_reduce_scatter_unused_params(True, recurse=False)
