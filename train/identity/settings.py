"""Which settings make a run what it is, and which may change on a resume."""

import os
import re
from collections.abc import Mapping
from typing import Any

import rdzv
from train.config import flatten
from train.hydra_app.sweep import present_job
from train.identity.local_keys import is_local
from train.preparation.run_setup import RunSetup

KIND_OF_OPTIMIZER_STATE = ("optimizer._target_", "optimizer.amsgrad", "optimizer.centered")


def run_settings(
    setup: RunSetup,
    first_weights: str | None,
    also_fixed: Mapping[str, Any] | None = None,
    also_adjustable: Mapping[str, str] | None = None,
) -> rdzv.Settings:
    """`first_weights`: the hash of those that `trainer.init_from` names."""
    config, trainer = setup.config, setup.config.trainer
    in_lockstep = {} if config.parallel.mode == "data" else {"trainer.micro_batch": trainer.micro_batch}
    adjustable = {**in_lockstep, "parallel": config.parallel.mode}
    return rdzv.Settings(
        steps=setup.steps,
        name=re.sub(r"\W+", "-", config.task_name).strip("-"),
        run=config.run,
        fixed={**_fixed_settings(setup, first_weights), **(also_fixed or {})},
        adjustable={**adjustable, **(also_adjustable or {})},
        code=[setup.task.task, config],
        evaluate_every=setup.evaluate_every,
        monitor=trainer.monitor.removeprefix("val/"),
        monitor_mode=trainer.monitor_mode,
        patience=trainer.patience,
        micro_batch=trainer.micro_batch,
        skip_bad_samples=trainer.skip_bad_samples,
        loss_scaling=setup.hardware.precision == "fp16",
        sync=rdzv.Sync(**config.sync.model_dump(exclude_none=True)),
        standby=trainer.standby,
        sweep=present_job(),
        weights_metadata=setup.task.weights_metadata(),
        continue_from=trainer.continue_from,
        same_to_continue=KIND_OF_OPTIMIZER_STATE,
        directory=os.path.expanduser(config.output_dir),
        checkpoint_every_seconds=config.checkpoint.every_seconds,
        checkpoint_keep=config.checkpoint.keep,
    )


def _fixed_settings(setup: RunSetup, first_weights: str | None) -> dict[str, Any]:
    """What shapes the result. The run's name is a hash of these, so list a new key under `_added_` in its YAML."""
    config, trainer = setup.config, setup.config.trainer
    shared = {key: value for key, value in config.task.items() if key not in setup.task.local_settings()}
    fixed = {
        **{key: value for key, value in flatten(shared, "task.").items() if not is_local(key, value)},
        **flatten(config.model_dump(include={"seed", "optimizer", "schedule"})),
        **({"trainer.init_from": f"weights with the hash {first_weights}"} if first_weights else {}),
        **flatten(trainer.model_dump(include={"ema", "continue_from"}, exclude_none=True), "trainer."),
        **setup.task.fixed_settings(),
        "sync.mode": config.sync.mode,
        "trainer.global_batch": trainer.global_batch,
        "trainer.clip_norm": trainer.clip_norm,
        # Each GPU picks its own among the other precisions.
        "trainer.precision": "fp64" if trainer.precision == "fp64" else "fp32 or less",
        "data": setup.task.data_fingerprint() or ", ".join(map(rdzv.fingerprint, setup.datasets)),
    }
    return {key: _as_int_if_whole(value) for key, value in config.without_added_keys(fixed).items()}


def _as_int_if_whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
