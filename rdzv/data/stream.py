"""Reading an iterable dataset step by step, and finding a step again after a resume or a heal."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rdzv.base.console import Waiting, say
from rdzv.base.errors import RdzvError
from rdzv.data.pieces import Piece
from rdzv.data.seeds import reseed

_END = object()


class Mark(NamedTuple):
    """Where a step begins."""

    step: int
    epoch: int
    position: int
    state: Any  # the dataset's own
    digest: str = ""  # of that step's samples, which shows whether `state` really leads back to them


class Stream:
    """Every worker reads every sample, so all have the same steps. When the dataset ends, the next epoch begins.

    It holds the samples of the step that was read last, by their position in the epoch.
    """

    def __init__(self, dataset: Iterable[Any], global_batch: int, seed: int) -> None:
        self._dataset: Any = dataset
        self._global_batch = global_batch
        self._seed = seed
        self._is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._start = self.mark = Mark(1, 0, 0, self._dataset_state())
        self._step = self._epoch = self._position = 0  # of what was read last
        self._iterator: Iterator[Any] | None = None
        self._read_step()
        self.first_samples, self._first_digest = list(self._samples.values()), self._digest()

    def __getitem__(self, position: int) -> Any:
        """-1, -2 and so on are the stream's first samples."""
        sample = self.first_samples[-1 - position] if position < 0 else self._samples[position]
        return copy.copy(sample) if isinstance(sample, Mapping) else sample  # some collators pop keys, and steps repeat

    def batch(self, step: int, on_progress: Callable[[], None]) -> Piece:
        if not self._step <= step <= self._step + 1:
            self._move_towards(step)
        waiting = Waiting(quiet_seconds=2) if self._step + 1 < step else None
        while self._step < step:
            self._read_step()
            if waiting:
                on_progress()
                waiting.because(f"Reading the stream up to step {step}. One with an exact state_dict would jump there.")
        return self._batch

    def _move_towards(self, step: int) -> None:
        mark = self.mark
        if mark.digest and mark.step <= step and not mark.step <= self._step <= step:
            self._go_to(mark)
            self._read_step()
            if self._digest() == mark.digest:
                return
            say("The stream's state_dict leads to other samples, as after a shuffle buffer. Replaying the stream.")
            self._start_over()
        elif step < self._step:
            self._start_over()

    def _start_over(self) -> None:
        self._go_to(self._start)
        self._read_step()
        if self._digest() != self._first_digest:
            raise RdzvError(
                f"The stream {type(self._dataset).__name__} must be read from its start again, but now gives other "
                "samples. Make its __iter__ start anew. The same command resumes the run."
            )

    def _go_to(self, mark: Mark) -> None:
        if self._is_stateful:
            self._dataset.load_state_dict(copy.deepcopy(mark.state))
        self.mark, self._iterator = mark, None
        self._step, self._epoch, self._position = mark.step - 1, mark.epoch, mark.position

    def _read_step(self) -> None:
        # Datasets differ in what their state means between two epochs, so none is taken there.
        is_markable = self._is_stateful and self._iterator is not None
        before = Mark(self._step + 1, self._epoch, self._position, self._dataset_state() if is_markable else None)
        while not self._read_within_epoch():
            pass
        self._step += 1
        if is_markable:
            self.mark = before._replace(digest=self._digest())

    def _read_within_epoch(self) -> bool:
        """Whether there was any sample left."""
        place, first = (self._seed, "train", self._epoch), self._position
        if self._iterator is None:
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(self._epoch)
            reseed(*place, "stream")
            self._iterator = iter(self._dataset)
        self._samples: dict[int, Any] = {}
        for position in range(first, first + self._global_batch):
            reseed(*place, position, "stream")
            if (sample := next(self._iterator, _END)) is _END:
                if position == 0:
                    raise self._error_for_no_samples()
                self._iterator, self._epoch, self._position = None, self._epoch + 1, 0
                break
            self._samples[position], self._position = sample, position + 1
        self._batch = Piece(place, first, list(self._samples))
        return bool(self._samples)

    def _error_for_no_samples(self) -> RdzvError:
        name = type(self._dataset).__name__
        if not self._epoch:
            return RdzvError(f"The stream {name} has no samples.")
        return RdzvError(
            f"The stream {name} has ended after step {self._step}, and gives nothing for another epoch. "
            f"Make its __iter__ start anew, or set trainer.steps={self._step}."
        )

    def _dataset_state(self) -> Any:
        return copy.deepcopy(self._dataset.state_dict()) if self._is_stateful else None

    def _digest(self) -> str:
        ends = self._samples[self._batch.indices[0]], self._samples[self._batch.indices[-1]]
        return hashlib.sha256(b"".join(_as_bytes(ends))).hexdigest()[:16]


def _as_bytes(value: Any) -> Iterator[bytes]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _as_bytes(item)
    elif isinstance(value, torch.Tensor):
        # Rounded, since processors differ in the last bit of a computed float.
        yield (value.bfloat16().float() if value.is_floating_point() else value).to_dense().numpy(force=True).tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif hasattr(value, "__array_interface__"):
        yield np.asarray(value).tobytes()
    else:
        yield from _as_bytes({key: each for key, each in getattr(value, "__dict__", {}).items() if _is_plain(each)})


def _is_plain(value: Any) -> bool:
    """Not an object of the user's own, which may point back at the sample."""
    return isinstance(value, torch.Tensor | np.ndarray | str | bytes | int | float)
