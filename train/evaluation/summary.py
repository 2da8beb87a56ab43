"""Metrics over the whole validation set: those of torchmetrics, and what the task's `summarize` makes."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rdzv
from train.evaluation.metric_states import STATE_PREFIX, export_state, merge_states
from train.reporting.hook_guard import HookGuard
from train.task import CheckedTask

Record = Callable[[Mapping[str, Any], float], None]
"""Takes a micro-batch's metrics and its weight."""

MOST_CELLS_SHOWN = 10_000


class Summary:
    def __init__(self, task: CheckedTask, device: torch.device) -> None:
        self._task = task
        self._device = device
        self._guard = HookGuard("summarize")
        self._metrics = {name: metric.to(device) for name, metric in _checked(task.validation_metrics()).items()}
        self.reports: dict[str, Any] = {}
        """After `compute`: by tag, what is no number of the validation, such as a picture."""

    @contextmanager
    def recording(self, record: Record) -> Iterator[Record]:
        """For one evaluation. Each worker updates its own metrics, and only their states travel."""
        updated = set()

        def update_and_record(values: Mapping[str, Any], weight: float) -> None:
            arguments = {name: value for name, value in values.items() if isinstance(value, tuple | list)}
            for name in arguments if weight else ():
                if name not in self._metrics:
                    raise rdzv.RdzvError(
                        f"The task's loss gives several values as `{name}`, but validation_metrics lacks it."
                    )
                self._metrics[name].update(*arguments[name])
                updated.add(name)
            record({name: value for name, value in values.items() if name not in arguments}, weight)

        self.reports = {}
        for metric in self._metrics.values():
            metric.reset()
        yield update_and_record
        for name in sorted(updated):
            record(export_state(name, self._metrics[name]), 1)
        if self._metrics:  # so that `compute` is called, and says so, even if no metric was given any arguments
            record({STATE_PREFIX: rdzv.PerSample(torch.zeros(1))}, 1)

    def compute(self, rows: Mapping[str, Tensor]) -> dict[str, float]:
        """From all workers' rows. Gives the numbers that go under `val/`, without that prefix."""
        results: dict[str, Any] = {}
        for name, metric in self._metrics.items():
            if not merge_states(name, metric, rows, self._device):
                raise rdzv.RdzvError(f'`loss` must give the arguments of each metric: {{"{name}": (logits, labels)}}')
            if isinstance(result := metric.compute(), dict):
                results |= {f"{name}/{key}": each for key, each in result.items()}
            else:
                results[name] = result
        values = {f"val/{name}": each if _is_number(each) else _as_text(each) for name, each in results.items()}
        per_sample = {name: each for name, each in rows.items() if not name.startswith(STATE_PREFIX)}
        values |= self._guard.call(self._task.summarize, per_sample | results)
        numbers = {tag: float(each) for tag, each in values.items() if tag.startswith("val/") and _is_number(each)}
        self.reports = {tag: each for tag, each in values.items() if tag not in numbers}
        return {tag.removeprefix("val/"): number for tag, number in numbers.items()}


def _checked(metrics: Any) -> Any:
    if not hasattr(metrics, "items") or not all(hasattr(each, "compute") for each in metrics.values()):
        raise rdzv.RdzvError('validation_metrics must return metrics of torchmetrics by name: {"f1": F1Score(...)}')
    return metrics


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _as_text(result: Any) -> str:
    """A confusion matrix, or a score for each class."""
    if not isinstance(result, Tensor):
        return str(result)
    return np.array2string(result.numpy(force=True), sys.maxsize, precision=4, threshold=MOST_CELLS_SHOWN)
