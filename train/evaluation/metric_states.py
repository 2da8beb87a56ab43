"""Combining the workers' metrics of torchmetrics. Their states travel as `rdzv.PerSample` rows."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

import rdzv

STATE_PREFIX = "torchmetrics:"


def export_state(name: str, metric: Any) -> dict[str, rdzv.PerSample]:
    """Each tensor has a name of its own, since their shapes may differ."""
    worker, rows = uuid.uuid4().hex, {}
    for path, part in _parts(name, metric):
        for key, state in part.metric_state.items():
            for number, tensor in enumerate(state if isinstance(state, list) else [state]):
                if not isinstance(tensor, Tensor):
                    raise rdzv.RdzvError(f"The state of the metric `{name}` must be tensors, but {key} is not.")
                rows[f"{path}{key}:{worker}-{number:09}"] = rdzv.PerSample(tensor[None])
    return rows


def merge_states(name: str, metric: Any, rows: Mapping[str, Tensor], device: torch.device) -> bool:
    """Give the metric the state of all workers together. False: none has sent any."""
    sent = defaultdict(list)
    for row_name in sorted(rows):
        sent[row_name.rpartition(":")[0]].append(rows[row_name][0])
    has_state = False
    for path, part in _parts(name, metric):
        states = {key: [each.to(device) for each in sent[f"{path}{key}"]] for key in part.metric_state}
        if any(states.values()):
            _reduce(part, states)
            has_state = True
    return has_state


def _reduce(metric: Any, states: Mapping[str, list[Tensor]]) -> None:
    """Only its `sync` knows how each state is reduced. That asks for the workers' values of each tensor it holds."""
    gathered = {}
    for key, own in metric.metric_state.items():
        placeholder = torch.empty(0)
        gathered[id(placeholder)] = states[key]
        setattr(metric, key, [placeholder][: len(states[key])] if isinstance(own, list) else placeholder)
    with metric.sync_context(lambda tensor, group: gathered[id(tensor)], distributed_available=lambda: True):
        merged = metric.metric_state
    for key, state in merged.items():
        is_list = isinstance(getattr(metric, key), list)
        setattr(metric, key, [state] if is_list and isinstance(state, Tensor) else state)
    metric.distributed_available_fn = lambda: False  # else, beside a sharded model, `compute` would sync once more
    metric._update_count = 1  # else, on a worker that had no samples, it would warn


def _parts(name: str, metric: Any) -> Iterator[tuple[str, Any]]:
    """A collection or a wrapper has other metrics within."""
    for path, module in metric.named_modules():
        if hasattr(module, "sync_context"):
            yield f"{STATE_PREFIX}{name}:{path}:", module
