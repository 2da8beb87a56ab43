"""Making a micro-batch of a piece's samples. This may run in a loader process."""

import copy
import math
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from rdzv.base.errors import RdzvError
from rdzv.data.pieces import Piece
from rdzv.data.reading import SampleReader

OTHERS_COMPARED = 7
WITHOUT_INDEX_SELECT = (torch.uint16, torch.uint32, torch.uint64)


class Loaded(NamedTuple):
    batch: Any
    weight: float
    samples: int  # none: there is no batch
    unreadable: dict[int, str]  # by index, why it was left out


class Collator:
    def __init__(
        self, dataset: Any, collate: Callable[[list[Any]], Any], weigh: Callable[[Any], float | None] | None
    ) -> None:
        is_default = collate is default_collate and weigh is None
        self._reader = SampleReader(dataset, seeds_last=not is_default)
        self._table = dataset if is_default and _is_plain_table(dataset) else None
        self.collate = collate
        self.weigh = weigh

    def __getitem__(self, piece: Piece) -> Loaded:
        return self.load(piece)

    def load(self, piece: Piece, without: Collection[int] = ()) -> Loaded:
        positions, indices = piece.positions, piece.indices
        if without:
            positions = [position for position, index in zip(positions, indices, strict=True) if index not in without]
            indices = [index for index in indices if index not in without]
        if self._table is not None and indices:
            rows = torch.from_numpy(np.array(indices, np.int64))
            columns = [each.index_select(0, rows) for each in self._table.tensors]
            return Loaded(columns, float(len(indices)), len(indices), {})
        samples, errors = self._reader.read(piece.place, positions, indices)
        if errors:  # again, so that `collate` draws what it will once they are known
            return self._load_without(piece, without, {index: _reason(error) for index, error in errors.items()})
        if not samples:
            return Loaded(None, 0.0, 0, {})
        try:
            batch = self.collate(samples)
        except Exception:
            reasons = {indices[number]: why for number, why in self._misfits(samples).items()}
            if not reasons or len(reasons) == len(samples) > 2:  # then the fault is in the code
                raise
            return self._load_without(piece, without, reasons)
        return Loaded(batch, self._weight(batch, len(samples)), len(samples), {})

    def _load_without(self, piece: Piece, without: Collection[int], unreadable: dict[int, str]) -> Loaded:
        loaded = self.load(piece, {*without, *unreadable})
        return loaded._replace(unreadable=unreadable | loaded.unreadable)

    def _misfits(self, samples: list[Any]) -> dict[int, str]:
        """Those that cannot be collated at all, or else not with most others, as a grey picture among coloured ones."""
        alone = {number: why for number, each in enumerate(samples) if (why := self._fault([each]))}
        if alone or len(samples) < 3:
            return alone
        misfits, others = {}, samples[:OTHERS_COMPARED]
        for number, sample in enumerate(samples):
            faults = [why for other in others if (why := self._fault([sample, other]))]
            if len(faults) > len(others) / 2:
                misfits[number] = faults[0]
        return misfits if len(misfits) < len(samples) / 2 else {}

    def _fault(self, samples: list[Any]) -> str | None:
        try:
            self.collate([copy.copy(each) if isinstance(each, Mapping) else each for each in samples])
        except Exception as error:
            return _reason(error)
        return None

    def _weight(self, batch: Any, samples: int) -> float:
        given = self.weigh(batch) if self.weigh else None
        weight = float(samples if given is None else given)
        if not 0 <= weight < math.inf:
            raise RdzvError(f"batch_weight gave {weight}. It must count what the loss is a mean over, so 0 or more.")
        return weight


def _is_plain_table(dataset: Any) -> bool:
    """Then one indexing for each tensor gives the batch that reading and stacking its samples would."""
    return type(dataset) is TensorDataset and all(
        type(each) is torch.Tensor
        and each.is_cpu
        and each.layout == torch.strided
        and each.is_contiguous()
        and each.dtype not in WITHOUT_INDEX_SELECT
        for each in dataset.tensors
    )


def _reason(error: Exception) -> str:
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, RdzvError):
        return f"cannot be read: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((each for each in reversed(frames) if "site-packages" not in each.filename), frames[-1])
    return f"cannot be read: {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})."
