"""`sync=stream`, after Streaming DiLoCo (arXiv 2501.18512): a fragment merges while training goes on.

A worker sends how far its fragment is from the anchors. Some steps later it takes that out of its weights, and puts
the outer step in. So it keeps what it has learnt meanwhile, and what quantizing left out, for the next turn.

A new model changes fast, and its copies soon drift apart. So the early rounds are short. They only average, since an
outer momentum on top of the optimizer's own makes short rounds unstable.
"""

from collections import deque
from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import torch
from torch import nn

from rdzv.group.base import Arrival, Group
from rdzv.sync.buffers import BufferBackup
from rdzv.sync.copied_buffers import copy_buffers
from rdzv.sync.diloco import Copy, Rounds
from rdzv.sync.fragments import Fragment, Span, cut
from rdzv.sync.quantizing import BLOCK, dequantize, quantize, quantized_bytes
from rdzv.sync.settings import Sync

EARLY_ROUND_STEPS = 4
_CHUNK = 2048 * BLOCK  # so many numbers are worked on at a time, and stay in the CPU's cache
_WEIGHT_BYTES = 8  # a message is the weight of its samples, and then each chunk's change


class _InFlight(NamedTuple):
    group: Group
    turn: int
    due: int  # the step after which it is finished
    arrival: Arrival


def round_steps(settings: Sync, step: int) -> int:
    """The length of the round that this step is in, and so the number of fragments."""
    is_early = step <= settings.warmup_steps + settings.early_steps
    return min(EARLY_ROUND_STEPS, settings.every) if is_early else settings.every


def delay_of(settings: Sync, step: int) -> int:
    """A fragment must be back before its next turn."""
    return min(settings.delay, round_steps(settings, step))


class StreamedRounds(Rounds):
    """It has a fragment for each step of a round, so every step sends the same number of bytes."""

    def __init__(self, parameters: Mapping[nn.Parameter, str], settings: Sync) -> None:
        super().__init__(parameters, settings, fragments=settings.every)
        self._early_fragments = cut(self._parameters, round_steps(settings, step=0))
        self._in_flight: deque[_InFlight] = deque()
        self.buffers: BufferBackup | None = None  # a full merge gives all workers those of the busiest

    def before_local_step(self, group: Group, weight: float) -> None:
        """A worker that is alone has nothing to merge with, and trains as under `exact`."""
        if group.size > 1:
            super().before_local_step(group, weight)
        else:
            self._require_same_parameters()
            self._anchors, self._momenta = {}, {}

    @torch.no_grad()
    def take_turn(self, group: Group, step: int) -> None:
        """Finish the merge that has had its time, and start that of the next fragment."""
        turn = self._turn(step)
        while self._in_flight and self._in_flight[0].due <= step:
            self._finish_oldest()
        last_started = self._in_flight[-1].turn if self._in_flight else self._outer_steps
        if self._anchors and turn > last_started:
            arrival = group.start_all_gather(self._message(turn, round_steps(self._settings, step)))
            self._in_flight.append(_InFlight(group, turn, step + delay_of(self._settings, step), arrival))

    @torch.no_grad()
    def merge(self, group: Group, step: int) -> list[Copy]:
        if self._in_flight and self._in_flight[0].group is not group:
            self._in_flight.clear()  # nothing is lost, as those changes are still in the weights
        while self._in_flight:
            self._finish_oldest()
        everyone = super().merge(group, step)
        if self.buffers and group.size > 1 and (furthest := max(everyone)).weight:
            copy_buffers(group, self.buffers, everyone.index(furthest), is_wanted_here=self.merged_at == furthest.step)
        return everyone

    def _fragment_of(self, turn: int) -> Fragment:
        """The early rounds end with their last fragment, so no weight is ever in flight twice."""
        turn -= self._settings.early_steps
        fragments = self._fragments if turn > 0 else self._early_fragments
        return fragments[(turn - 1) % len(fragments)]

    def _message(self, turn: int, steps_since_last: int) -> torch.Tensor:
        weight = torch.tensor([sum(list(self._weights)[-steps_since_last:])], dtype=torch.float64, device="cpu")
        changes = map(self._quantized_change, self._fragment_of(turn).chunks(_CHUNK))
        return torch.cat([weight.view(torch.uint8), *changes])

    def _quantized_change(self, chunk: Fragment) -> torch.Tensor:
        change = torch.empty(chunk.size, dtype=torch.float32, device="cpu")
        for span, part in chunk.split(change):
            torch.sub(span.of(self._parameters).cpu(), span.of(self._anchors), out=part)
        return quantize(change, self._settings.bits)

    def _finish_oldest(self) -> None:
        group, turn, _, arrival = self._in_flight.popleft()
        self._finish(turn, arrival(), group.rank)

    def _finish(self, turn: int, messages: torch.Tensor, rank: int) -> None:
        weights = [each[:_WEIGHT_BYTES].clone().view(torch.float64).item() for each in messages]
        shares = [each / sum(weights) if sum(weights) else 1 / len(weights) for each in weights]
        end = _WEIGHT_BYTES
        for chunk in self._fragment_of(turn).chunks(_CHUNK):
            first, end = end, end + quantized_bytes(chunk.size, self._settings.bits)
            changes = [dequantize(each[first:end], chunk.size, self._settings.bits) for each in messages]
            # In the order of the ranks, so that all workers get the same anchors.
            mean = reduce(torch.Tensor.add_, map(torch.mul, changes, shares))
            for span, part in chunk.split(mean):
                self._outer_step(turn, span, part)
            for span, correction in chunk.split(mean.sub_(changes[rank])):
                with span.editing(self._parameters) as values:
                    values.add_(correction.to(values.device))
        self._outer_steps = turn

    def _outer_step(self, turn: int, span: Span, change: torch.Tensor) -> None:
        """Turns `change` into the step. No product is fused with a sum, since only some CPUs and builds would."""
        if turn > self._settings.early_steps:
            rate, decay = self._settings.outer_lr, self._settings.outer_momentum
            change.add_(span.of(self._momenta).mul_(decay).add_(change) * decay).mul_(rate)
        span.of(self._anchors).add_(change)
