"""Working out the outline of a model that a script has just built."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rdzv.base.identity import digest
from rdzv.base.model_outline import ModelOutline

MOST_VALUES = 4096  # of a tensor
MOST_ENTRIES = 300_000  # of a vocabulary
LARGEST_VALUE = 1e4  # a mask holds the lowest number of its type, which depends on the GPU
PROJECTIONS = 4


def outline(model: nn.Module, others: Sequence[object]) -> ModelOutline:
    """`others` may hold constants too, as a task does."""
    held = dict(_unsaved("model", model))
    for each in others:
        held |= _held_by(type(each).__name__, each)
    return ModelOutline(
        parameters={
            name: f"{tuple(each.shape)} {str(each.dtype).removeprefix('torch.')}"
            for name, each in model.named_parameters()
        },
        frozen=[name for name, each in model.named_parameters() if not each.requires_grad],
        tensors={f"{name} {tuple(each.shape)}": sketch for name, each in held.items() if (sketch := _sketch(each))},
        vocabularies={name: hashes for name, each in held.items() if (hashes := _hash_vocabulary(name, each))},
        hash_seed=os.environ.get("PYTHONHASHSEED") or "random",
    )


def _unsaved(prefix: str, model: nn.Module) -> Iterator[tuple[str, Any]]:
    saved = {f"{prefix}.{key}" for key in model.state_dict()}
    yield from ((name, each) for name, each in model.named_buffers(prefix) if name not in saved)
    for path, module in model.named_modules(prefix=prefix):
        if f"{path}._extra_state" in saved:  # which may hold any of its attributes
            continue
        # weight_norm, spectral_norm and pruning compute `weight` from parameters such as `weight_orig`.
        computed = {name.rpartition("_")[0] for name, _ in module.named_parameters(recurse=False)}
        for name, value in vars(module).items():
            if name not in computed and f"{path}.{name}" not in saved:
                yield f"{path}.{name}", value


def _held_by(prefix: str, owner: object) -> dict[str, Any]:
    held: dict[str, Any] = {}
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, nn.Module):  # a loss with class weights, say
            held |= dict(value.named_buffers(f"{prefix}.{name}"))
        else:
            held[f"{prefix}.{name}"] = value
    return held


def _sketch(value: Any) -> list[float] | None:
    """A few numbers that rounding hardly moves. A checksum would tell two GPUs apart."""
    if type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
        if value.requires_grad or value.is_quantized or value.is_nested:
            return None
    elif not (type(value) is np.ndarray and value.dtype.kind in "biufc"):
        return None
    if not (size := int(np.prod(value.shape))):
        return None
    places = np.linspace(0, size - 1, min(size, MOST_VALUES)).astype(np.int64)
    some = np.array(value[np.unravel_index(places, value.shape)].tolist() if value.ndim else [value.item()])
    some = np.nan_to_num(some.real.astype(np.float64).clip(-LARGEST_VALUE, LARGEST_VALUE))
    return [float(f"{each:.4g}") for each in (np.linalg.norm(some), *_directions()[:, : len(some)] @ some)]


@cache
def _directions() -> Any:
    """Checkpoints hold sketches, so these must never change."""
    return np.random.RandomState(0).standard_normal((PROJECTIONS, MOST_VALUES))


def _hash_vocabulary(name: str, value: Any) -> tuple[str, str] | None:
    """For a list of words, or a dict between words and numbers. Libraries keep private ones in any order."""
    is_private = name.rpartition(".")[2].startswith("_")
    if is_private or not isinstance(value, list | tuple | dict) or not 1 < len(value) <= MOST_ENTRIES:
        return None
    pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
    if isinstance(pairs[0][1], str):
        pairs = [(word, number) for number, word in pairs]
    if not all(isinstance(word, str) and isinstance(number, int) for word, number in pairs):
        return None
    words, numbers = zip(*pairs, strict=True)
    return digest([sorted(words), sorted(numbers)], 8), digest(sorted(pairs), 8)
