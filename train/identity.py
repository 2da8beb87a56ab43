"""Which settings make a run what it is, and which may differ between machines or change on a resume."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

import rdzv
from train.config import Config
from train.hydra_app import flatten
from train.sweep import present_job
from train.task import CheckedTask

MOST_SAMPLES = 4096
MOST_BYTES = 16 << 20
MOST_DEPTH = 4  # a sample may point back at its dataset

_MACHINE_KEY = re.compile(r"(.*\.)?(encoding|device|(num_|loader_)?workers)")
_PATH_KEY = re.compile(r"(.*[._])?(paths?|dirs?|directory|root|files?|filename|folder)")
_ANCHORED_PATH = re.compile(r"([A-Za-z]:[\\/]|/|\\\\|(~|\.\.?)[\\/])\w.*")


def replica_settings(
    config: Config,
    task: CheckedTask,
    data: tuple[Any, Any],
    steps: int,
    evaluate_every: int,
    loss_scaling: bool,
    first_weights: str | None,
) -> rdzv.Settings:
    trainer = config.trainer
    fixed = {
        **{key: value for key, value in flatten(config.task, "task.") if not _is_local(key, value)},
        **dict(flatten(config.model_dump(include={"seed", "optimizer", "schedule"}))),
        **({"trainer.init_from": f"weights with the hash {first_weights}"} if first_weights else {}),
        "sync.mode": config.sync.mode,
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
        sync=rdzv.Sync(**config.sync.model_dump(exclude_none=True)),
        sweep=present_job(),
        directory=os.path.expanduser(config.output_dir),
        checkpoint_every_seconds=config.checkpoint.every_seconds,
        checkpoint_keep=config.checkpoint.keep,
    )


def _is_local(key: str, value: Any) -> bool:
    """Where the data lies differs between machines. What it holds is compared by its fingerprint."""
    if _MACHINE_KEY.fullmatch(key):
        return True
    if isinstance(value, list):
        return any(_is_local(key, item) for item in value)
    if _PATH_KEY.fullmatch(key):
        return value is None or isinstance(value, str)
    return isinstance(value, str) and _is_path(value)


def _is_path(text: str) -> bool:
    return bool(_ANCHORED_PATH.fullmatch(text) or (re.search(r"\w[\\/.]\w", text) and os.path.exists(text)))


def _same_number(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _fingerprint(dataset: Any) -> str:
    first = _hash_samples(dataset, 16)
    if first != _hash_samples(dataset, 16):
        rdzv.say(
            f"Warning: {type(dataset).__name__} has randomness of its own, so the result depends on the machines, "
            "and only its length is compared between them. Draw from torch, random or numpy.random instead."
        )
        return f"{len(dataset)} samples"
    return f"{len(dataset)} samples ({_hash_samples(dataset, MOST_SAMPLES)})"


def _hash_samples(dataset: Any, most: int) -> str:
    """Takes them from all over the dataset."""
    hasher, hashed = hashlib.sha256(), 0
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), most)).round().astype(int)
    for index in np.random.RandomState(0).permutation(indices).tolist():
        rdzv.reseed("fingerprint", index)
        for part in _parts(dataset[index]):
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
