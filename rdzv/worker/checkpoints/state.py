"""A worker's model, optimizer and other objects, captured as a `Snapshot` and restored from one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rdzv.base.devices import read_numbers
from rdzv.base.errors import RdzvError
from rdzv.formats.manifest import MODEL
from rdzv.formats.snapshot import Snapshot, Stateful
from rdzv.formats.state_tree import decode, encode
from rdzv.worker.checkpoints.module_state import load_module
from rdzv.worker.checkpoints.optimizer_state import (
    capture_optimizer,
    continue_optimizer,
    load_optimizer,
    sparse_parameters,
)

REQUIRES_GRAD = "rdzv.requires_grad"  # in the tree: the parameters that were frozen or thawed since the start
EVALUATION_WEIGHTS = "rdzv.evaluation_weights"  # a part with other values for some keys of the model's state_dict
RECORDS = "rdzv.records"  # a part that may differ between workers, as a log does, without that causing a heal
TRAINING_WEIGHTS = "rdzv.training_weights"  # starts the paths of the model's own values for those keys


class State:
    """The objects that make up a replica, by name. The one called `model` is the model."""

    def __init__(self, parts: Mapping[str, Stateful]) -> None:
        model = parts.get(MODEL)
        if not isinstance(model, nn.Module):
            raise RdzvError('A Replica\'s state needs the model, as in {"model": model, "optimizer": optimizer}.')
        self.model = model
        # Evaluation weights come first: a snapshot may take them from the live model, which a restore overwrites.
        self._parts = dict(sorted(parts.items(), key=lambda item: item[0] != EVALUATION_WEIGHTS))
        self._optimizers = [part for part in parts.values() if isinstance(part, torch.optim.Optimizer)]
        modules = {"" if name == MODEL else f"{name}.": part for name, part in parts.items()}
        # The model comes last, so that a parameter that is also in another part goes by the model's name.
        self.names = {
            parameter: prefix + name
            for prefix, part in sorted(modules.items(), key=lambda item: item[0], reverse=True)
            if isinstance(part, nn.Module)
            for name, parameter in part.named_parameters()
        }
        self.first_buffer_shapes = {name: buffer.shape for name, buffer in model.named_buffers()}
        self.note_what_is_frozen()

    def note_what_is_frozen(self) -> None:
        """So far that is the script's doing, at every start. Any later freeze or thaw is part of the state."""
        self._first_requires_grad = {parameter: parameter.requires_grad for parameter in self.names}

    @property
    def device(self) -> torch.device:
        return next((parameter.device for parameter in self.trainable()), torch.device("cpu"))

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.names if parameter.requires_grad]

    def sparse(self) -> set[nn.Parameter]:
        """The parameters whose optimizer needs sparse gradients."""
        return {parameter for optimizer in self._optimizers for parameter in sparse_parameters(optimizer)}

    def has_nan(self) -> bool:
        return any(read_numbers([parameter.detach().sum().isnan() for parameter in self.trainable()]))

    def add(self, name: str, part: Stateful) -> None:
        self._parts[name] = part

    def capture(self, with_optimizers: bool = True) -> Snapshot:
        """The live tensors themselves, not copies."""
        tensors: dict[str, torch.Tensor] = {}
        tree = self._capture_both_weights(tensors) if EVALUATION_WEIGHTS in self._parts else {}
        for name, part in self._parts.items():
            if name in tree:
                continue
            if not isinstance(part, torch.optim.Optimizer):
                tree[name] = encode(part.state_dict(), name, tensors)
            elif with_optimizers:
                tree[name] = encode(capture_optimizer(part, self.names), name, tensors)
        flags = self._first_requires_grad
        if flipped := {self.names[each]: not first for each, first in flags.items() if each.requires_grad != first}:
            tree[REQUIRES_GRAD] = encode(flipped, REQUIRES_GRAD, tensors)
        return Snapshot(tensors, tree)

    def restore(self, snapshot: Snapshot) -> None:
        if (saved := snapshot.tree.keys() - {REQUIRES_GRAD}) != self._parts.keys():
            raise RdzvError(f"The saved state holds {sorted(saved)}, but this run has {sorted(self._parts)}.")
        flipped = decode(snapshot.tree.get(REQUIRES_GRAD, {}), {}, copy=False)
        for parameter, name in self.names.items():
            parameter.requires_grad_(flipped.get(name, self._first_requires_grad[parameter]))
        for name, part in self._parts.items():
            content = decode(snapshot.tree[name], snapshot.tensors, copy=not isinstance(part, nn.Module))
            if isinstance(part, torch.optim.Optimizer):
                load_optimizer(part, content, self.names)
            elif isinstance(part, nn.Module):
                load_module(part, content)
            else:
                part.load_state_dict(content)

    def continue_from(self, snapshot: Snapshot) -> None:
        """Take another run's weights, and what its optimizers have learnt. Their options and all other parts stay."""
        for name, part in self._parts.items():
            if name == EVALUATION_WEIGHTS:
                part.load_state_dict(decode(snapshot.tree.get(name, {}), snapshot.tensors, copy=True))
            elif not isinstance(part, nn.Module | torch.optim.Optimizer):
                continue
            elif name not in snapshot.tree:
                raise RdzvError(f"Its state has no {name}.")
            elif isinstance(part, nn.Module):
                load_module(part, decode(snapshot.tree[name], snapshot.tensors, copy=False))
            else:
                continue_optimizer(part, decode(snapshot.tree[name], snapshot.tensors, copy=True), self.names)

    def _capture_both_weights(self, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        """The evaluation weights take the model's paths, so they are what its file holds, and what an export gives."""
        weights, for_evaluation = self.model.state_dict(), self._parts[EVALUATION_WEIGHTS].state_dict()
        if unknown := for_evaluation.keys() - weights.keys():
            raise RdzvError(f"{EVALUATION_WEIGHTS} has {min(unknown)!r}, which is no key of the model's state_dict.")
        items = [
            [key, encode(value, f"{TRAINING_WEIGHTS if key in for_evaluation else MODEL}/{key}", tensors)]
            for key, value in weights.items()
        ]
        return {MODEL: {"dict": items}, EVALUATION_WEIGHTS: encode(for_evaluation, MODEL, tensors)}
