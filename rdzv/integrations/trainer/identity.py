"""A Trainer's arguments as a run's `Settings`."""

import hashlib
import re
from dataclasses import fields, replace
from enum import Enum
from pathlib import Path, PureWindowsPath
from typing import Any

from transformers import TrainingArguments
from transformers.trainer_callback import ExportableState

from rdzv.base.paths import fit_for_a_run
from rdzv.formats.tensor_file import read_path
from rdzv.integrations.trainer import adapters
from rdzv.integrations.trainer.batches import Batches
from rdzv.worker.settings import Settings

FIXED = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "seed", "data_seed"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("optim", "optim_args", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("label_smoothing_factor", "neftune_noise_alpha", "dataloader_drop_last", "train_sampling_strategy"),
    *("metric_for_best_model", "greater_is_better"),
)
"""Stored runs depend on these lists, as a run is named after a hash of what they pick."""
FIXED_IN_ADAPTER = ("peft_type", "lora_alpha", "lora_dropout", "use_rslora")
_LOCAL = re.compile(r"_.*|(.*_)?(dir|path|file|folder|proc|workers|offloading|token)")
ADJUSTABLE = ("eval_strategy", "eval_steps", "eval_delay", "save_strategy", "save_steps", "load_best_model_at_end")
PLACES_READ, BYTES_READ = 32, 4096  # of each file of a pretrained model


def settings_of(trainer: Any, chosen: Settings, steps: int, batches: Batches) -> Settings:
    args, model = trainer.args, trainer.model
    fixed = {name: _plain(getattr(args, name)) for name in FIXED} | _of_subclass(args) | {"data": batches.data}
    fixed |= _of_model(model) | _of_callbacks(trainer.callback_handler.callbacks)
    fixed["optim"] = [fixed["optim"].removesuffix("_fused"), _of_optimizer(trainer.optimizer.optimizer)]
    if adapters.is_peft(model):
        fixed |= {key: _plain(adapters.adapter_settings(model).get(key)) for key in FIXED_IN_ADAPTER}
    storing = adapters.storing(model)
    return replace(
        chosen,
        steps=steps,
        name=fit_for_a_run(PureWindowsPath(args.output_dir).name[:80] or "trainer"),
        fixed=fixed,
        adjustable={name: _plain(getattr(args, name)) for name in ADJUSTABLE} | {"first batch": batches.first_order},
        evaluate_every=steps,  # and when Trainer says so
        monitor=(args.metric_for_best_model or "loss").removeprefix("eval_"),
        monitor_mode="max" if args.greater_is_better else "min",
        micro_batch=args.train_batch_size,
        loss_scaling=trainer.accelerator.scaler is not None,
        reloaded_weights=storing.reloaded,
        weights_metadata=storing.metadata,
    )


def _of_subclass(args: Any) -> dict[str, Any]:
    """Such as DPO's `beta`. Defaults are left out, so that a library may add arguments."""
    common = {each.name for each in fields(TrainingArguments)}
    own = [each for each in fields(args) if each.name not in common and not _LOCAL.fullmatch(each.name)]
    values = {each.name: value for each in own if (value := _plain(getattr(args, each.name, None))) != each.default}
    return {name: value for name, value in values.items() if isinstance(value, int | float | str | list)}


def _of_model(model: Any) -> dict[str, Any]:
    """A folder counts by what it holds, since its path differs between PCs. The first weights may too."""
    source = str(getattr(model, "name_or_path", ""))
    if source and Path(source).is_dir():
        files = sorted(path for pattern in ("*.safetensors", "*model*.bin") for path in Path(source).glob(pattern))
        source = f"a folder ({hashlib.sha256(b''.join(map(_some_bytes, files))).hexdigest()[:8]})"
    config = getattr(getattr(model, "config", None), "__dict__", {})
    dropouts = {name: value for name, value in config.items() if "drop" in name and isinstance(value, float) and value}
    return dropouts | {"pretrained": source}


def _some_bytes(path: Path) -> bytes:
    size = path.stat().st_size
    starts = (size * place // PLACES_READ for place in range(PLACES_READ))
    return b"".join(read_path(path, start, min(BYTES_READ, size - start)) for start in starts)


def _of_optimizer(optimizer: Any) -> list[Any]:
    """The script may have made its own, whatever the arguments say."""
    defaults = optimizer.defaults  # a scheduler may have changed the groups' own, before a checkpoint of Trainer's
    groups = [[each.get("initial_lr", defaults.get("lr")), each.get("weight_decay")] for each in optimizer.param_groups]
    return [type(optimizer).__name__, defaults.get("betas"), defaults.get("momentum"), groups]


def _of_callbacks(callbacks: list[Any]) -> dict[str, Any]:
    """Such as the patience of early stopping."""
    given = (each.state().get("args", {}) for each in callbacks if isinstance(each, ExportableState))
    return {name: value for each in given for name, value in each.items() if isinstance(value, int | float)}


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value
