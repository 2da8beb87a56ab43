"""One step, as the training loop sees it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch

from rdzv.base.devices import read_numbers
from rdzv.base.errors import RdzvError
from rdzv.data.base_loader import Loading
from rdzv.sync.speed.balance import Share
from rdzv.worker.per_sample import PerSample, concatenated

Metrics = Mapping[str, torch.Tensor | float | PerSample | None]
Summarize = Callable[[dict[str, torch.Tensor]], Mapping[str, float]]


class Tally:
    """Weighted sums that stay on the device until the step's end, so that no micro-batch waits for it."""

    def __init__(self) -> None:
        self.weight = 0.0
        self.pieces = 0
        self.is_void = False  # the step is to be run again
        self.requests = 0
        self.sums: dict[str, tuple[float, float]] = {}  # for each metric, its weighted sum and the weight behind it
        self.rows: dict[str, torch.Tensor] = {}  # of each `PerSample` metric
        self._terms: list[tuple[str, torch.Tensor, float]] = []
        self._row_parts: list[dict[str, torch.Tensor]] = []

    def add(self, metrics: Metrics, weight: float) -> None:
        self.weight += weight
        for name, value in metrics.items():
            if isinstance(value, PerSample):
                # A copy, as a compiled model may write its next output into the same memory.
                self._row_parts.append({name: value.rows.detach().clone()})
            elif value is None:  # this micro-batch has nothing to say of it
                continue
            elif not isinstance(value, torch.Tensor):
                self._count(name, _as_number(name, value), weight)
            elif value.numel() == 1:
                self._terms.append((name, value.detach(), weight))
            else:
                raise RdzvError(f"`{name}` has shape {tuple(value.shape)}. It must be one number: the batch's mean.")

    @property
    def loss(self) -> float:
        """Its weighted sum, once settled."""
        return self.sums.get("loss", (0.0, 0.0))[0]

    def settle(self) -> None:
        """Wait for the device, and complete `sums` and `rows`."""
        self.rows = concatenated(self._row_parts) if self._row_parts else {}
        terms, self._terms = self._terms, []
        for (name, _, weight), value in zip(terms, read_numbers([tensor for _, tensor, _ in terms]), strict=True):
            self._count(name, value, weight)

    def _count(self, name: str, value: float, weight: float) -> None:
        total, weights = self.sums.get(name, (0.0, 0.0))
        self.sums[name] = total + value * weight, weights + weight


class Step:
    """A transaction: nothing that the loop computes counts until `commit` returns True."""

    def __init__(
        self,
        number: int,
        is_evaluation: bool,
        share: Share,
        loss_scale: float,
        loading: Loading,
        during_last_backward: Callable[[], AbstractContextManager[None]],
        on_commit: Callable[[Tally, Summarize | None], bool],
        is_delayed: bool = False,
    ) -> None:
        self.number = number
        """Counts from 1. An evaluation has the number of the step that it follows."""
        self.is_evaluation = is_evaluation
        self.share = share
        self.metrics: dict[str, float] = {}
        """After a successful commit: the means over the whole batch, `loss` among them."""
        self.per_sample: dict[str, torch.Tensor] = {}
        """After a successful commit: all workers' rows of each `PerSample` metric, in order and on the CPU."""
        self.loss_scale = loss_scale
        """What `backward` multiplies a loss by, besides its weight."""
        self.loading = loading
        """For rdzv's loaders, and not part of the public API."""
        self._on_progress = loading.on_progress
        self._during_last_backward = during_last_backward
        self._is_delayed = is_delayed
        self._had_last = False
        self._on_commit = on_commit
        self._tally = Tally()

    def backward(
        self, loss: torch.Tensor, weight: float = 1, metrics: Metrics | None = None, *, last: bool = False
    ) -> None:
        """Add a micro-batch's gradient. `loss` and `metrics` are means over its `weight` samples or tokens.

        Mark this worker's `last` one, and gradients start to leave while it still runs.
        """
        if self._had_last:
            raise RdzvError("step.backward was called again after last=True, when the gradients had left already.")
        self._had_last = last
        self._tally.pieces += 1
        self.measure({**(metrics or {}), "loss": loss}, weight)
        if weight:
            with self._during_last_backward() if last else nullcontext():
                _scaled_backward(loss, weight * self.loss_scale)
            self._on_progress()

    def measure(self, metrics: Metrics, weight: float = 1) -> None:
        """Add a micro-batch's metrics, as in an evaluation."""
        if weight:  # the mean over no samples is NaN
            self._tally.add(metrics, float(weight))
        if self.is_evaluation:
            self._on_progress()

    def repeat(self) -> None:
        """Make the commit fail on all workers, as after running out of memory. The step then comes again."""
        self._tally.is_void = True

    def commit(self, summarize: Summarize | None = None) -> bool:
        """Combine all workers' results. True: the mean gradients are in place. False: the step will come again.

        If there are `PerSample` rows, `summarize` makes more metrics of them. All workers get the first one's numbers.
        """
        if self.loading.pieces is not None:
            self._tally.pieces = self.loading.pieces
        return self._on_commit(self._tally, summarize)

    def _add_piece(self, run: Callable[[], torch.Tensor], weight: float, last: bool) -> None:
        """For `rdzv.integrations`: `run` gives a micro-batch's loss, and adds its gradient already weighted."""
        self._tally.pieces += 1
        with self._during_last_backward() if last else nullcontext():
            self.measure({"loss": run()}, weight)
        self._on_progress()

    def _request(self, requests: int) -> bool:
        """For `rdzv.integrations`: ask all workers for these, until the run's position shows them.

        True if this step will come again, so that they hold right after the step before. One with a delay cannot.
        """
        self._tally.requests = requests
        self._tally.is_void = bool(requests) and not self._is_delayed
        return self._tally.is_void


def _scaled_backward(loss: torch.Tensor, factor: float) -> None:
    if type(loss) is torch.Tensor and loss.dtype in (torch.float32, torch.float64) and isinstance(factor, float):
        loss.backward(torch.full_like(loss, factor))  # the same gradients, with two operations fewer
    else:
        (loss * factor).backward()


def _as_number(name: str, value: float) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise RdzvError(f"`{name}` is a {type(value).__name__}. It must be one number: the batch's mean.") from None
