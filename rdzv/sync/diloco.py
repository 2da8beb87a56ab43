"""DiLoCo (arXiv 2311.08105): each worker trains its own copy, and now and then they merge.

The weights are cut into fragments, which take their outer steps in turn, on fixed step numbers. `sync=diloco` has one
fragment, and waits for its merge. streaming.py lets a merge overlap with training.

A merge between two turns, for a newcomer, an evaluation or a save, only averages the copies.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from rdzv.base.errors import RdzvError
from rdzv.group.base import Group
from rdzv.sync.buckets import Buckets, full_width, half_width
from rdzv.sync.fragments import Fragment, Span, cut
from rdzv.sync.settings import Sync

BUCKET_BYTES = 8 << 20


class Copy(NamedTuple):
    """How far one worker's copy has come. The greatest is the furthest."""

    step: int
    merged_at: int
    outer_steps: int
    weight: float

    def has_anchors_of(self, other: "Copy") -> bool:
        return (self.merged_at, self.outer_steps) == (other.merged_at, other.outer_steps)


class Rounds:
    """DiLoCo's state between merges, and the merge itself. In a round, each fragment has one turn."""

    def __init__(self, parameters: Mapping[nn.Parameter, str], settings: Sync, fragments: int = 1) -> None:
        self._parameters = {name: parameter for parameter, name in parameters.items() if parameter.requires_grad}
        self._frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        self._settings = settings
        self._fragments = cut(self._parameters, fragments)
        # On the host, since GPU memory is scarce.
        self._anchors: dict[str, torch.Tensor] = {}  # the weights after their last outer step
        self._momenta: dict[str, torch.Tensor] = {}
        self._outer_steps = 0  # the last turn that was taken
        self._weights: deque[float] = deque(maxlen=int(settings.every) + 1)  # of this copy's samples, by step
        self.merged_at = 0

    def state_dict(self) -> dict[str, Any]:
        counts = {"outer_steps": self._outer_steps, "merged_at": self.merged_at}
        return {"anchors": self._anchors, "momenta": self._momenta, **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._anchors, self._momenta = dict(state["anchors"]), dict(state["momenta"])
        self._outer_steps, self.merged_at = state["outer_steps"], state["merged_at"]
        self._weights.clear()

    def before_local_step(self, group: Group, weight: float) -> None:
        """`weight` is that of this worker's samples in the step."""
        self._require_same_parameters()
        for name, parameter in self._parameters.items():
            if name not in self._anchors:
                self._anchors[name] = _on_host(parameter)
                self._momenta[name] = torch.zeros_like(self._anchors[name])
        self._weights.append(weight)

    def is_due(self, step: int) -> bool:
        return self._turn(step) > self._outer_steps

    @torch.no_grad()
    def merge(self, group: Group, step: int) -> list[Copy]:
        """Average the copies, and give them as they were.

        One whose anchors are not the furthest worker's is left out, and must heal.
        """
        own = Copy(step, self.merged_at, self._outer_steps, sum(self._weights))
        everyone = [Copy(*each) for each in group.gather(own)]
        furthest = max(everyone)
        takes_part = own.has_anchors_of(furthest)
        total = sum(each.weight for each in everyone if each.has_anchors_of(furthest))
        if group.size > 1 and total:
            self._average(group, own.weight / total if takes_part and self._anchors else None)
        if takes_part and step == furthest.step:
            if self.is_due(step):
                self._outer_step_on_merged_weights(self._turn(step))
            self.merged_at = step
            self._weights.clear()
        return everyone

    def _require_same_parameters(self) -> None:
        if any(parameter.requires_grad for parameter in self._frozen):
            mode = self._settings.mode
            raise RdzvError(f"sync={mode} cannot merge a parameter that was frozen when the Replica was made.")

    def _turn(self, step: int) -> int:
        """How many turns have come by the end of this step."""
        return (step - self._settings.warmup_steps) * len(self._fragments) // self._settings.every

    def _fragment_of(self, turn: int) -> Fragment:
        return self._fragments[(turn - 1) % len(self._fragments)]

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

    def _outer_step_on_merged_weights(self, turn: int) -> None:
        for span in self._fragment_of(turn).spans if self._anchors else ():
            self._outer_step(turn, span, span.of(self._parameters).cpu() - span.of(self._anchors))
            with span.editing(self._parameters) as values:
                values.copy_(span.of(self._anchors))
        self._outer_steps = turn

    def _outer_step(self, turn: int, span: Span, change: torch.Tensor) -> None:
        """Move the anchors by SGD with Nesterov momentum, which takes the mean change for its gradient."""
        rate, decay = self._settings.outer_lr, self._settings.outer_momentum
        momentum = span.of(self._momenta).mul_(decay).add_(change)
        span.of(self._anchors).add_(change.add_(momentum, alpha=decay), alpha=rate)


def _on_host(parameter: nn.Parameter) -> torch.Tensor:
    return parameter.detach().to("cpu", full_width(parameter.dtype), copy=True, memory_format=torch.contiguous_format)
