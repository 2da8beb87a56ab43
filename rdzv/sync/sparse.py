"""Gradients that stay sparse, for an optimizer that updates only the rows that a batch has used.

A row whose gradient is zero was used all the same, so the rows cannot be told from a dense sum.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn

from rdzv.base.errors import RdzvError
from rdzv.group.base import Group
from rdzv.sync.base import Exchange, Totals
from rdzv.sync.buckets import Buckets, full_width

Indices = list[list[int]]


class WithSparse(Exchange):
    """Adds the sparse parameters to the exchange of the others. Only their used rows travel, and uncompressed."""

    def __init__(self, dense: Exchange, sparse: Mapping[nn.Parameter, str], group: Group | None) -> None:
        """Without a `group`, each worker keeps the mean over its own samples."""
        super().__init__([*dense.parameters, *sparse], dense.factor)
        self._dense = dense
        self._sparse = sparse
        self._group = group

    def during_last_backward(self) -> AbstractContextManager[None]:
        return self._dense.during_last_backward()

    def gradients(self) -> list[torch.Tensor | None]:
        owns = map(self._coalesced, self._sparse)
        return [*self._dense.gradients(), *(None if own is None else own.values() for own in owns)]

    def send(self) -> None:
        self._dense.send()
        self.first_sent_at, self.is_stale = self._dense.first_sent_at, self._dense.is_stale
        self.seconds_in_backward = self._dense.seconds_in_backward

    @torch.no_grad()
    def finish(self, totals: Totals) -> None:
        count = len(self._dense.parameters)
        used = [each for each, is_used in zip(self._sparse, totals.used[count:], strict=True) if is_used]
        if self._group and used:
            self._take_means(self._group, used, totals.weight)
        else:
            for own in map(self._coalesced, used):
                if own is not None:
                    own.values().mul_(self.factor / totals.own_weight)
        # Last, since it may change lasting state, and a peer may be lost until then.
        self._dense.finish(Totals(totals.weight, totals.own_weight, totals.used[:count]))

    def _take_means(self, group: Group, parameters: Sequence[nn.Parameter], weight: float) -> None:
        owns = map(self._coalesced, parameters)
        everyone = group.gather([None if own is None else own.indices().tolist() for own in owns])
        widened = list(map(_over_all_rows, parameters, zip(*everyone, strict=True)))
        values = [each.values() for each in widened]
        sums = Buckets(group, values, full_width)
        sums.start_sums(values.__getitem__, self.factor)
        group.wait()
        for index, parameter in enumerate(parameters):
            values[index].copy_(sums.slots[index] / weight)
            parameter.grad = widened[index]

    def _coalesced(self, parameter: nn.Parameter) -> torch.Tensor | None:
        if parameter.grad is not None:
            if not parameter.grad.is_sparse:
                raise RdzvError(
                    f"The optimizer takes only sparse gradients, but that of {self._sparse[parameter]} is dense. "
                    "Give embeddings sparse=True. For a model with other layers too, use optimizer=adamw_sparse."
                )
            parameter.grad = parameter.grad.coalesce()
        return parameter.grad


def _over_all_rows(parameter: nn.Parameter, everyones: Sequence[Indices | None]) -> torch.Tensor:
    """This worker's gradient, with zeros in the rows that only others have. All get the rows in one order."""
    indices = torch.cat([torch.tensor(each, dtype=torch.long) for each in everyones if each], 1).to(parameter.device)
    values = parameter.new_zeros(indices.shape[1], *parameter.shape[len(indices) :])
    if (own := parameter.grad) is not None:
        indices, values = torch.cat([indices, own.indices()], 1), torch.cat([values, own.values()])
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=True).coalesce()
