"""Values of which a step needs every sample's own, such as predictions for a confusion matrix."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from rdzv.base.errors import RdzvError
from rdzv.group.base import Group
from rdzv.group.transfer import broadcast_tensors


@dataclass(frozen=True)
class PerSample:
    """Marks a metric that has a row for each sample. It is not averaged: `Step.per_sample` gets all the rows."""

    rows: torch.Tensor

    def __post_init__(self) -> None:
        if not isinstance(self.rows, torch.Tensor) or not self.rows.dim():
            raise RdzvError("rdzv.PerSample takes a tensor with a row for each sample of the micro-batch.")


def concatenated(parts: Iterable[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """On the CPU."""
    by_name = defaultdict(list)
    for part in parts:
        for name, rows in part.items():
            by_name[name].append(rows)
    for name, tensors in by_name.items():
        if len(shapes := {tuple(each.shape[1:]) for each in tensors}) > 1:
            raise RdzvError(f"The rows of `{name}` have different shapes, {min(shapes)} and {max(shapes)}. Pad them.")
    return {name: torch.cat(tensors).cpu() for name, tensors in sorted(by_name.items())}


def gather_rows(group: Group, own: Mapping[str, torch.Tensor], sources: Iterable[int]) -> dict[str, torch.Tensor]:
    """Shares follow each other by rank, so the rows come in the order of the micro-batches.

    They do not travel with the reports, whose messages would stay that large for the rest of the run.
    """
    if group.size == 1:
        return dict(own)
    return concatenated(broadcast_tensors(group, rank, own if rank == group.rank else None) for rank in sources)
