"""A worker's model, optimizer and other objects, captured as a `Snapshot` and restored from one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rdzv.base.devices import read_numbers
from rdzv.base.errors import RdzvError
from rdzv.formats.snapshot import MODEL, Snapshot, Stateful, decode, encode

KERNEL_CHOICES = ("fused", "foreach", "capturable")  # an optimizer's options that belong to the machine


class State:
    """The objects that make up a replica, by name. The one called `model` is the model."""

    def __init__(self, parts: Mapping[str, Stateful]) -> None:
        model = parts.get(MODEL)
        if not isinstance(model, nn.Module):
            raise RdzvError('A Replica\'s state needs the model, as in {"model": model, "optimizer": optimizer}.')
        self.model = model
        self._parts = dict(parts)
        modules = {"" if name == MODEL else f"{name}.": part for name, part in parts.items()}
        # The model comes last, so that a parameter that is also in another part goes by the model's name.
        self.names = {
            parameter: prefix + name
            for prefix, part in sorted(modules.items(), key=lambda item: item[0], reverse=True)
            if isinstance(part, nn.Module)
            for name, parameter in part.named_parameters()
        }

    @property
    def device(self) -> torch.device:
        return next((parameter.device for parameter in self.trainable()), torch.device("cpu"))

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.names if parameter.requires_grad]

    def has_nan(self) -> bool:
        return any(read_numbers([parameter.detach().sum().isnan() for parameter in self.trainable()]))

    def add(self, name: str, part: Stateful) -> None:
        self._parts[name] = part

    def capture(self, with_optimizers: bool = True) -> Snapshot:
        """The live tensors themselves, not copies."""
        tensors: dict[str, torch.Tensor] = {}
        tree = {}
        for name, part in self._parts.items():
            content = part.state_dict()
            if isinstance(part, torch.optim.Optimizer):
                if not with_optimizers:
                    continue
                content = _by_name(content, self._names_in(part))
            tree[name] = encode(content, name, tensors)
        return Snapshot(tensors, tree)

    def restore(self, snapshot: Snapshot) -> None:
        if snapshot.tree.keys() != self._parts.keys():
            raise RdzvError(f"The saved state holds {sorted(snapshot.tree)}, but this run has {sorted(self._parts)}.")
        for name, part in self._parts.items():
            content = decode(snapshot.tree[name], snapshot.tensors, copy=not isinstance(part, nn.Module))
            if isinstance(part, torch.optim.Optimizer):
                content = _by_number(content, self._names_in(part))
                for group, own_group in zip(content["param_groups"], part.param_groups, strict=False):
                    group |= {key: own_group[key] for key in KERNEL_CHOICES if key in own_group}
            elif isinstance(part, nn.Module):
                # A module's own state_dict carries its version; without that, loading takes ours for an old one.
                own = part.state_dict()
                own.clear()
                own.update(content)
                content = own
            part.load_state_dict(content)
            if isinstance(part, torch.optim.Optimizer):
                _lay_out_like_parameters(part)

    def _names_in(self, optimizer: torch.optim.Optimizer) -> list[str]:
        try:
            return [self.names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
        except KeyError:
            raise RdzvError(
                "The optimizer has a parameter that is in no module of the Replica's state. Add its module."
            ) from None


def _by_name(content: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """torch numbers an optimizer's parameters. Names also hold when the model is laid out another way."""
    return {
        "state": {names[number]: state for number, state in sorted(content["state"].items())},
        "param_groups": [
            {key: value for key, value in group.items() if key not in KERNEL_CHOICES}
            | {"params": [names[number] for number in group["params"]]}
            for group in content["param_groups"]
        ],
    }


def _by_number(content: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    if [name for group in content["param_groups"] for name in group["params"]] != names:
        raise RdzvError(
            "The optimizer's parameters, or their groups, differ from those in the checkpoint. "
            "Undo that change, or start a new run under another name."
        )
    numbers = {name: number for number, name in enumerate(names)}
    return {
        "state": {numbers[name]: state for name, state in content["state"].items()},
        "param_groups": [
            {**group, "params": [numbers[n] for n in group["params"]]} for group in content["param_groups"]
        ],
    }


def _lay_out_like_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Tensors are stored contiguous, but a fused kernel walks a channels-last parameter and its state side by side."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            is_alike = torch.is_tensor(value) and value.layout == torch.strided and value.shape == parameter.shape
            if is_alike and value.stride() != parameter.stride():
                state[key] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
