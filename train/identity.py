"""Which settings make a run what it is, and which may differ between machines or change on a resume."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch

import rdzv
from train.config import Config
from train.hydra_app import flatten
from train.seeds import reseed
from train.task import CheckedTask

MOST_SAMPLES = 4096
MOST_BYTES = 16 << 20

_LOCAL_KEY = re.compile(r"(.*[._])?(paths?|dirs?|directory|root|files?|filename|folder|encoding|device|workers)")
_ANCHORED_PATH = re.compile(r"([A-Za-z]:[\\/]|~?[\\/]|\.\.?[\\/]).+")


def replica_settings(
    config: Config, task: CheckedTask, data: tuple[Any, Any], steps: int, evaluate_every: int, loss_scaling: bool
) -> rdzv.Settings:
    trainer = config.trainer
    fixed = {
        **{key: value for key, value in flatten(config.task, "task.") if not _is_local(key, value)},
        **dict(flatten(config.model_dump(include={"seed", "optimizer", "schedule", "sync"}))),
        "trainer.global_batch": trainer.global_batch,
        "trainer.clip_norm": trainer.clip_norm,
        # Each card picks its own among the other precisions.
        "trainer.precision": "fp64" if trainer.precision == "fp64" else "fp32 or less",
        "data": task.data_fingerprint() or ", ".join(_fingerprint(each) for each in data if each is not None),
    }
    return rdzv.Settings(
        steps=steps,
        name=re.sub(r"\W+", "-", config.task_name).strip("-"),
        run=config.run,
        fixed={key: _same_number(value) for key, value in fixed.items()},
        adjustable={"trainer.micro_batch": trainer.micro_batch, "parallel": config.parallel.mode},
        code=[task.task, config],
        evaluate_every=None if data[1] is None else evaluate_every,
        loss_scaling=loss_scaling,
        directory=os.path.expanduser(config.output_dir),
        checkpoint_every_seconds=config.checkpoint.every_seconds,
        checkpoint_keep=config.checkpoint.keep,
    )


def _is_local(key: str, value: Any) -> bool:
    """Where the data lies differs between machines. What it holds is compared by its fingerprint."""
    if _LOCAL_KEY.fullmatch(key) and (key.endswith(("workers", "device")) or not isinstance(value, int | float)):
        return True
    if isinstance(value, list):
        return any(_is_local(key, item) for item in value)
    if not isinstance(value, str) or key.endswith("_target_"):
        return False
    return bool(_ANCHORED_PATH.fullmatch(value) or (re.search(r"\w[\\/.]\w", value) and os.path.exists(value)))


def _same_number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _fingerprint(dataset: Any) -> str:
    """Hashes samples from all over the dataset, as many as a second or so allows."""
    size = len(dataset)
    hasher, hashed = hashlib.sha256(), 0
    indices = np.linspace(0, size - 1, min(size, MOST_SAMPLES)).round().astype(int)
    for index in np.random.RandomState(0).permutation(indices).tolist():
        reseed("fingerprint", index)
        for part in _parts(dataset[index]):
            hasher.update(part)
            hashed += len(part)
        if hashed > MOST_BYTES:
            break
    return f"{size} samples ({hasher.hexdigest()[:8]})"


def _parts(sample: Any) -> Iterator[bytes]:
    if isinstance(sample, str):
        yield sample.encode(errors="replace")
    elif isinstance(sample, bytes):
        yield sample
    elif isinstance(sample, Mapping) or is_dataclass(sample):
        items = sample if isinstance(sample, Mapping) else vars(sample)
        yield from _parts([value for key, value in items.items() if not _LOCAL_KEY.fullmatch(str(key))])
    elif isinstance(sample, list | tuple):
        for item in sample:
            yield from _parts(item)
    elif isinstance(sample, torch.Tensor):
        # Rounded, since processors differ in the last bit of a computed float.
        values = sample.detach().to_dense().cpu()
        yield ((values.bfloat16().view(torch.int16) if values.is_floating_point() else values).numpy().tobytes())
    elif (array := np.asarray(sample)).dtype.kind in "biuf":
        yield from _parts(torch.from_numpy(array.astype(np.float64 if array.dtype.kind == "f" else np.int64)))
