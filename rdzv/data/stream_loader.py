"""Loading this worker's micro-batches of an iterable dataset."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import default_collate

from rdzv.base.errors import RdzvError
from rdzv.data.base_loader import BaseLoader, Loading, StepInfo
from rdzv.data.collating import Collator
from rdzv.data.pieces import Piece, cut
from rdzv.data.stream import Mark, Stream


class StreamLoader(BaseLoader):
    """As `Loader`, for an iterable dataset. Put it in the Replica's state, so that a resume finds its place.

    Every worker reads the whole stream, in its own process, and collates only its share.
    """

    _indices_are_stable = False

    def __init__(
        self,
        dataset: Iterable[Any],
        global_batch: int,
        micro_batch: int,
        seed: int,
        *,
        collate: Callable[[list[Any]], Any] = default_collate,
        batch_weight: Callable[[Any], float | None] | None = None,
        device: torch.device | str = "cpu",
        float_dtype: torch.dtype | None = None,
    ) -> None:
        if min(global_batch, micro_batch) < 1:
            raise RdzvError(f"A StreamLoader's sizes are {global_batch} and {micro_batch}, but must be at least 1.")
        self._stream = Stream(dataset, global_batch, seed)
        self._seed = seed
        super().__init__(Collator(self._stream, collate, batch_weight), micro_batch, device, float_dtype)

    @property
    def first_samples(self) -> list[Any]:
        """Those of step 1."""
        return self._stream.first_samples

    def start(self) -> None:
        """It has read its first step already."""

    def any_batch(self, samples: int | None = None) -> Any:
        positions = range(len(self.first_samples))[: samples or self.micro_batch]
        piece = Piece((self._seed, "train", 0), 0, [-1 - position for position in positions])
        return self._on_device(self._collator.load(piece))

    def samples_in(self, step: StepInfo) -> int:
        return len(self._stream.batch(step.number, step.loading.on_progress))

    def state_dict(self) -> dict[str, Any]:
        return self._stream.mark._asdict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stream.mark = Mark(**state)

    def _pieces(self, number: int, loading: Loading) -> list[Piece]:
        batch = self._stream.batch(number, loading.on_progress)
        loading.stream_place = f"sample {batch.indices[-1]} of epoch {int(batch.place[-1]) + 1}"
        return cut(batch, self._first_size)

    def _others(self, index: int) -> Iterator[int]:
        return iter([-1])
