"""`sync=powersgd` (arXiv 1905.13727): a few directions of each gradient matrix travel, and the rest waits its turn."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from rdzv.group.base import Group
from rdzv.sync.base import Exchange, Totals, gradient_to_fill
from rdzv.sync.buckets import Buckets, full_width
from rdzv.sync.summing import Summing

MOST_TRIED = 16_000_000  # numbers


def is_worth_compressing(tensor: torch.Tensor, rank: int) -> bool:
    return tensor.dim() > 1 and tensor.is_floating_point() and 2 * compressed_size(tensor, rank) < tensor.numel()


def compressed_size(tensor: torch.Tensor, rank: int) -> int:
    return rank * (len(tensor) + tensor.numel() // max(1, len(tensor)))


@torch.no_grad()
def costs(parameters: Sequence[nn.Parameter], rank: int) -> tuple[float, float]:
    """The fraction of the bytes that would travel, and a step's seconds of arithmetic, from a trial on this device."""
    large = [each for each in parameters if is_worth_compressing(each, rank)]
    total, to_compress = sum(map(torch.numel, parameters)), sum(map(torch.numel, large))
    fraction = 1 - (to_compress - sum(compressed_size(each, rank) for each in large)) / max(1, total)
    tried, started = 0, time.perf_counter()
    for matrix in (each.flatten(1).float() for each in large if tried < MOST_TRIED):
        scratch = matrix + matrix
        left = scratch @ scratch.new_ones(scratch.shape[1], rank)
        right = scratch.T @ left
        torch.mm(left, right.T, out=scratch.addmm_(left, right.T))[0, 0].item()
        tried += matrix.numel()
    return fraction, (time.perf_counter() - started) * to_compress / max(1, tried)


class Memory:
    """What lasts from step to step. The directions are part of the replica; the errors are this worker's own."""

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
        self.step = 0  # after which the errors were left

    def state_dict(self) -> dict[str, Any]:
        directions = {self._names[parameter]: value for parameter, value in self.directions.items()}
        return {"directions": directions, "usual_weight": self.usual_weight}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for parameter, value in self.directions.items():
            value.copy_(state["directions"][self._names[parameter]])
        self.usual_weight = state["usual_weight"]


class PowerSGD(Exchange):
    """Each matrix M, with its error added, is taken to be P Qᵀ. P comes from the last step's Q, and Q from P."""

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
            memory.errors.clear()  # this worker has been away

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
        """In the gradient's own memory, where its layout allows."""
        matrix = gradient_to_fill(parameter).flatten(1).to(full_width(parameter.dtype))
        if self.factor != 1:
            matrix.mul_(self.factor)
        error = self._memory.errors.get(parameter)
        return matrix if error is None else matrix.add_(error)


def _orthonormal(sums: Buckets) -> dict[int, torch.Tensor]:
    """On the host and in fp64, since devices differ in the signs that they choose, and all workers must agree."""
    for bucket in sums.buckets:
        host = bucket.flat.cpu().double()
        sizes = [sums.slots[index].numel() for index in bucket.indices]
        for index, part in zip(bucket.indices, host.split(sizes), strict=True):
            matrix = part.view(sums.slots[index].shape)
            matrix.copy_(torch.linalg.qr(matrix).Q)
        bucket.flat.copy_(host)
    return sums.slots
