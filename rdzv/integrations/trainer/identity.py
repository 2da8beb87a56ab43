"""A Trainer's arguments as a run's `Settings`."""

import re
from dataclasses import fields, replace
from enum import Enum
from itertools import count
from pathlib import PureWindowsPath
from typing import Any

from transformers import TrainingArguments

from rdzv.base.paths import fit_for_a_run
from rdzv.integrations.trainer import adapters
from rdzv.integrations.trainer.batches import Batches
from rdzv.worker.settings import Settings, SweepJob

FIXED = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "seed", "data_seed"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "weight_decay", "max_grad_norm"),
    *("optim", "optim_args", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("label_smoothing_factor", "neftune_noise_alpha", "dataloader_drop_last", "train_sampling_strategy"),
)
"""Stored runs depend on these lists, as a run is named after a hash of what they pick."""
FIXED_IN_ADAPTER = ("peft_type", "lora_alpha", "lora_dropout", "use_rslora")
_LOCAL = re.compile(r"_.*|(.*_)?(dir|path|file|folder|proc|workers|offloading|token)")
ADJUSTABLE = ("eval_strategy", "eval_steps", "eval_delay", "save_strategy", "save_steps", "load_best_model_at_end")

calls = count(1)  # every node goes through a script's calls of `train` in the same order


def settings_of(trainer: Any, chosen: Settings, steps: int, batches: Batches) -> Settings:
    args, model, call = trainer.args, trainer.model, next(calls)
    fixed = {name: _plain(getattr(args, name)) for name in FIXED} | _of_subclass(args) | {"data": batches.data}
    fixed["optim"] = fixed["optim"].removesuffix("_fused")
    fixed["pretrained"] = _last_part(getattr(model, "name_or_path", ""))
    if adapters.is_peft(model):
        fixed |= {key: _plain(adapters.adapter_settings(model).get(key)) for key in FIXED_IN_ADAPTER}
    storing = adapters.storing(model)
    return replace(
        chosen,
        steps=steps,
        name=fit_for_a_run(_last_part(args.output_dir)[:80] or "trainer"),
        fixed=fixed,
        adjustable={name: _plain(getattr(args, name)) for name in ADJUSTABLE} | {"first batch": batches.first_order},
        evaluate_every=steps,  # and when Trainer says so
        monitor=(args.metric_for_best_model or "loss").removeprefix("eval_"),
        monitor_mode="max" if args.greater_is_better else "min",
        micro_batch=args.train_batch_size,
        loss_scaling=trainer.accelerator.scaler is not None,
        sweep=SweepJob("rdzv.elastic", call, str(call) if call > 1 else None),
        reloaded_weights=storing.reloaded,
        weights_metadata=storing.metadata,
    )


def _of_subclass(args: Any) -> dict[str, Any]:
    """Such as DPO's `beta`. Defaults are left out, so that a library may add arguments."""
    common = {each.name for each in fields(TrainingArguments)}
    own = [each for each in fields(args) if each.name not in common and not _LOCAL.fullmatch(each.name)]
    values = {each.name: value for each in own if (value := _plain(getattr(args, each.name, None))) != each.default}
    return {name: value for name, value in values.items() if isinstance(value, int | float | str | list)}


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value


def _last_part(path: object) -> str:
    return PureWindowsPath(str(path)).name  # which takes either slash
