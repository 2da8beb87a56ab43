"""`sync=diloco` (arXiv 2311.08105): each worker trains its own copy, and now and then they merge.

The outer steps fall on fixed step numbers. A merge between two of them, for a newcomer, an evaluation or a save,
only averages the copies.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from rdzv.base.errors import RdzvError
from rdzv.group.base import Group
from rdzv.sync.buckets import Buckets, full_width, half_width
from rdzv.sync.settings import Sync

BUCKET_BYTES = 8 << 20


class Rounds:
    """DiLoCo's state between merges, and the merge itself."""

    def __init__(self, parameters: Mapping[nn.Parameter, str], settings: Sync) -> None:
        self._parameters = {name: parameter for parameter, name in parameters.items() if parameter.requires_grad}
        self._frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        self._settings = settings
        # On the host, since they are seldom needed, and GPU memory is scarce.
        self._anchors: dict[str, torch.Tensor] = {}  # the weights after the last outer step
        self._momenta: dict[str, torch.Tensor] = {}
        self._outer_steps = 0
        self.merged_at = 0
        self.weight = 0.0  # of the samples that this copy has seen since then

    def state_dict(self) -> dict[str, Any]:
        counts = {"outer_steps": self._outer_steps, "merged_at": self.merged_at}
        return {"anchors": self._anchors, "momenta": self._momenta, **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._anchors, self._momenta = dict(state["anchors"]), dict(state["momenta"])
        self._outer_steps, self.merged_at, self.weight = state["outer_steps"], state["merged_at"], 0.0

    def before_local_step(self) -> None:
        if any(parameter.requires_grad for parameter in self._frozen):
            raise RdzvError("sync=diloco cannot merge a parameter that was frozen when the Replica was made.")
        for name, parameter in self._parameters.items():
            if name not in self._anchors:
                self._anchors[name] = _on_host(parameter)
                self._momenta[name] = torch.zeros_like(self._anchors[name])

    def is_due(self, step: int) -> bool:
        return (step - self._settings.warmup_steps) // self._settings.every > self._outer_steps

    @torch.no_grad()
    def merge(self, group: Group, step: int) -> None:
        """Average the copies. One that missed the furthest worker's last merge is left out, and must heal."""
        everyone = group.gather([step, self.merged_at, self.weight])
        furthest, merged_at, _ = max(everyone)
        takes_part = self.merged_at == merged_at
        total = sum(weight for _, theirs, weight in everyone if theirs == merged_at)
        if group.size > 1 and total:
            self._average(group, self.weight / total if takes_part and self._anchors else None)
        if takes_part and step == furthest:
            if self.is_due(step):
                self._outer_step()
                self._outer_steps = (step - self._settings.warmup_steps) // self._settings.every
            self.merged_at, self.weight = step, 0.0

    def _average(self, group: Group, part: float | None) -> None:
        """`part` is this copy's fraction of the average, or None if it is left out.

        Only the changes since the anchors are sent, so 16 bits are enough.
        """
        parameters, names = self._parameters, list(self._parameters)

        def change(index: int) -> torch.Tensor | None:
            return _on_host(parameters[names[index]]).sub_(self._anchors[names[index]]).mul_(part) if part else None

        shapes = [torch.empty((), dtype=each.dtype, device="cpu").expand(each.shape) for each in parameters.values()]
        sums = Buckets(group, shapes, half_width, BUCKET_BYTES)
        sums.start_sums(change)
        group.wait()
        if part is not None:
            for index, name in enumerate(names):
                parameters[name].copy_(self._anchors[name] + sums.slots[index])

    def _outer_step(self) -> None:
        """SGD with Nesterov momentum, which takes the round's change for its gradient."""
        rate, decay = self._settings.outer_lr, self._settings.outer_momentum
        for name, parameter in self._parameters.items():
            anchor, momentum = self._anchors[name], self._momenta[name]
            change = _on_host(parameter).sub_(anchor)
            momentum.mul_(decay).add_(change)
            parameter.copy_(anchor.add_(change.add_(momentum, alpha=decay), alpha=rate))


def _on_host(parameter: nn.Parameter) -> torch.Tensor:
    return parameter.detach().to("cpu", full_width(parameter.dtype), copy=True, memory_format=torch.contiguous_format)
