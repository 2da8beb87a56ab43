"""train/main.py, printing what it holds and its peak memory: before the model, before the first step, and at each."""

import json
import re
import runpy
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import rdzv
from rdzv.worker.checkpoints.shards import local
from train.parallel import fsdp, pipeline, tensor  # noqa: F401 (so that every mode starts from the same imports)
from train.task import CheckedTask


def tell(moment: str, held: int = 0) -> None:
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    print("METER", json.dumps({"moment": moment, "time": time.time(), "peak": peak, "held": held}), flush=True)


def after_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    parameters = [each for group in optimizer.param_groups for each in group["params"] if not each.is_meta]
    states = [each for parameter in parameters for each in [parameter.grad, *optimizer.state[parameter].values()]]
    storages = [local(each).untyped_storage() for each in parameters + states]
    tell("step", sum({each.data_ptr(): each.nbytes() for each in storages}.values()) if len(parameters) > 1 else 0)


def meter(kind: Any) -> None:
    steps = kind.steps

    def metered(*arguments: Any, **options: Any) -> Iterator[rdzv.Step]:
        for number, step in enumerate(steps(*arguments, **options)):
            if number == 0:
                tell("ready")
            yield step

    kind.steps = metered


def build_model(task: CheckedTask, build: Any = CheckedTask.build_model) -> Any:
    tell("empty")
    return build(task)


CheckedTask.build_model = build_model  # type: ignore[method-assign, assignment]
meter(rdzv.Replica)
meter(rdzv.Team)
register_optimizer_step_post_hook(after_update)
runpy.run_module("train.main", run_name="__main__")
