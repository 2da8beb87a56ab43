"""`sync=powersgd` (arXiv 1905.13727): send a low-rank approximation of each gradient matrix.

What the approximation leaves out is kept as an error, and added to the next step's gradient.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from rdzv.group.base import Group
from rdzv.sync.base import Exchange, Totals, gradient_to_fill
from rdzv.sync.buckets import Buckets, full_width
from rdzv.sync.summing import Summing

MAX_TRIAL_ELEMENTS = 16_000_000


class Costs(NamedTuple):
    sent_fraction: float  # of the gradients' bytes
    seconds: float  # of arithmetic in one step


def is_worth_compressing(tensor: torch.Tensor, rank: int) -> bool:
    return tensor.dim() > 1 and tensor.is_floating_point() and 2 * compressed_size(tensor, rank) < tensor.numel()


def compressed_size(tensor: torch.Tensor, rank: int) -> int:
    return rank * (len(tensor) + tensor.numel() // max(1, len(tensor)))


def sent_fraction(parameters: Sequence[nn.Parameter], rank: int) -> float:
    saved = sum(each.numel() - compressed_size(each, rank) for each in parameters if is_worth_compressing(each, rank))
    return 1 - saved / max(1, sum(map(torch.numel, parameters)))


@torch.no_grad()
def costs(parameters: Sequence[nn.Parameter], rank: int) -> Costs:
    """Estimate what PowerSGD would cost, by timing its arithmetic on some of the parameters."""
    large = [each for each in parameters if is_worth_compressing(each, rank)]
    to_compress = sum(map(torch.numel, large))
    tried, started = 0, time.perf_counter()
    for parameter in large:
        if tried >= MAX_TRIAL_ELEMENTS:
            break
        matrix = parameter.flatten(1).float()
        scratch = matrix + matrix
        left = scratch @ scratch.new_ones(scratch.shape[1], rank)
        right = scratch.T @ left
        torch.mm(left, right.T, out=scratch.addmm_(left, right.T))[0, 0].item()  # `item` waits for the device
        tried += matrix.numel()
    return Costs(sent_fraction(parameters, rank), (time.perf_counter() - started) * to_compress / max(1, tried))


class Memory:
    """PowerSGD's state. The directions (Q) are the same on all workers, and saved. The errors are this worker's own."""

    def __init__(self, parameters: Mapping[nn.Parameter, str], rank: int) -> None:
        self.rank = rank
        self._names = parameters
        generator = torch.Generator().manual_seed(0)
        self.directions = {
            each: torch.randn(each[0].numel(), rank, generator=generator).to(each.device, full_width(each.dtype))
            for each in parameters
            if is_worth_compressing(each, rank)
        }
        self.errors: dict[nn.Parameter, torch.Tensor] = {}
        self.usual_weight = 0.0
        self.step = 0  # that the errors come from

    def state_dict(self) -> dict[str, Any]:
        directions = {self._names[parameter]: value for parameter, value in self.directions.items()}
        return {"directions": directions, "usual_weight": self.usual_weight}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for parameter, value in self.directions.items():
            value.copy_(state["directions"][self._names[parameter]])
        self.usual_weight = state["usual_weight"]


class PowerSGD(Exchange):
    """Each matrix M, with its error added, is approximated as P Qᵀ. P comes from the last step's Q, and Q from P."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], factor: float, group: Group, memory: Memory, step: int
    ) -> None:
        super().__init__(parameters, factor)
        self._group = group
        self._memory = memory
        self._step = step
        self._large = [index for index, each in enumerate(parameters) if each in memory.directions]
        self._small = [index for index, each in enumerate(parameters) if each not in memory.directions]
        small = [parameters[index] for index in self._small]
        self._whole = Summing(small, factor, Buckets(group, small, full_width))
        if memory.step != step - 1:
            memory.errors.clear()  # they are stale: this worker has missed steps

    @torch.no_grad()
    def send(self) -> None:
        self._whole.send()
        self.first_sent_at = self._whole.first_sent_at
        large = [self.parameters[index] for index in self._large]
        self._matrices = [self._with_error(parameter) for parameter in large]
        lefts = [matrix @ self._memory.directions[each] for each, matrix in zip(large, self._matrices, strict=True)]
        self._lefts = Buckets(self._group, lefts, full_width)
        self._lefts.start_sums(lefts.__getitem__)

    @torch.no_grad()
    def finish(self, totals: Totals) -> None:
        lefts = _orthonormal(self._lefts)
        own_rights = [matrix.T @ lefts[at] for at, matrix in enumerate(self._matrices)]
        rights = Buckets(self._group, own_rights, full_width)
        rights.start_sums(own_rights.__getitem__)
        self._group.wait()

        memory = self._memory
        self._whole.finish(Totals(totals.weight, totals.own_weight, [totals.used[index] for index in self._small]))
        weight = max(totals.weight, memory.usual_weight / 2)  # an epoch's short last batch must not blow the errors up
        for at, index in enumerate(self._large):
            parameter, left, right = self.parameters[index], lefts[at], rights.slots[at]
            if not totals.used[index]:
                parameter.grad = None
                continue
            matrix, gradient = self._matrices[at], gradient_to_fill(parameter)
            memory.errors[parameter] = torch.addmm(
                matrix, left, own_rights[at].T, alpha=-1, out=memory.errors.get(parameter)
            )
            memory.directions[parameter].copy_(right)
            gradient.copy_(torch.mm(left / weight, right.T, out=matrix).view(parameter.shape))
        memory.usual_weight, memory.step = totals.weight, self._step

    def _with_error(self, parameter: nn.Parameter) -> torch.Tensor:
        """The gradient as a matrix, plus its error. It reuses the gradient's memory if the layout allows."""
        matrix = gradient_to_fill(parameter).flatten(1).to(full_width(parameter.dtype))
        if self.factor != 1:
            matrix.mul_(self.factor)
        error = self._memory.errors.get(parameter)
        return matrix if error is None else matrix.add_(error)


def _orthonormal(sums: Buckets) -> dict[int, torch.Tensor]:
    """QR runs on the host and in fp64, because devices choose different signs and all workers must agree."""
    for bucket in sums.buckets:
        host = bucket.flat.cpu().double()
        sizes = [sums.slots[index].numel() for index in bucket.indices]
        for index, part in zip(bucket.indices, host.split(sizes), strict=True):
            matrix = part.view(sums.slots[index].shape)
            matrix.copy_(torch.linalg.qr(matrix).Q)
        bucket.flat.copy_(host)
    return sums.slots
