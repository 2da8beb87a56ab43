"""A hash of a dataset, by which machines see that they have the same data. Stored runs depend on its exact value."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rdzv.base.console import say
from rdzv.data.seeds import reseed

MOST_SAMPLES = 4096
MOST_BYTES = 16 << 20
MOST_DEPTH = 4  # a sample may point back at its dataset
_ANCHORED_PATH = re.compile(r"([A-Za-z]:[\\/]|/|\\\\|(~|\.\.?)[\\/])\w.*")


def fingerprint(dataset: Any) -> str:
    """The length of a map-style dataset, and a hash of up to 4,096 of its samples. It moves the random generators."""
    first = _hash_samples(dataset, 16)
    if first != _hash_samples(dataset, 16):
        say(
            f"Warning: {type(dataset).__name__} has randomness of its own, so the result depends on the machines, "
            "and only its length is compared between them. Draw from torch, random or numpy.random instead."
        )
        return f"{len(dataset)} samples"
    return f"{len(dataset)} samples ({_hash_samples(dataset, MOST_SAMPLES)})"


def _hash_samples(dataset: Any, most: int) -> str:
    """The samples come from all over the dataset."""
    hasher, hashed, failures = hashlib.sha256(), 0, 0
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), most)).round().astype(int)
    for index in np.random.RandomState(0).permutation(indices).tolist():
        reseed("fingerprint", index)
        try:
            sample = dataset[index]
        except Exception:  # a loader names that sample, or skips it
            if (failures := failures + 1) == len(indices):  # the fault is in the code, so its traceback helps
                raise
            continue
        for part in _parts(sample):
            hasher.update(part)
            hashed += len(part)
        if hashed > MOST_BYTES:
            break
    return hasher.hexdigest()[:8]


def _parts(sample: Any, depth: int = 0) -> Iterator[bytes]:
    if isinstance(sample, str):
        yield b"" if _is_path(sample) else sample.encode(errors="replace")
    elif isinstance(sample, bytes):
        yield sample
    elif isinstance(sample, torch.Tensor):
        # Rounded, since processors differ in the last bit of a computed float.
        values = sample.detach().to_dense().cpu()
        yield (values.bfloat16().view(torch.int16) if values.is_floating_point() else values).numpy().tobytes()
    elif isinstance(sample, int | float) or hasattr(sample, "__array_interface__"):  # also PIL's images
        if (array := np.asarray(sample)).dtype.kind in "biuf":
            yield from _parts(torch.from_numpy(array.astype(np.float64 if array.dtype.kind == "f" else np.int64)))
    elif depth < MOST_DEPTH:
        fields = sample if isinstance(sample, Mapping) else getattr(sample, "__dict__", {})
        for item in sample if isinstance(sample, list | tuple) else fields.values():
            yield from _parts(item, depth + 1)


def _is_path(text: str) -> bool:
    return bool(_ANCHORED_PATH.fullmatch(text) or (re.search(r"\w[\\/.]\w", text) and os.path.exists(text)))
