"""The one line that a script adds. It imports transformers only once it has a Trainer to check."""

import os
import sys
from pathlib import Path
from typing import Any, Literal, TypeVar

from rdzv.base.errors import RdzvError
from rdzv.base.failures import explain_errors
from rdzv.integrations.trainer.launching import ELASTIC_VARIABLE, refusal_of_sharding
from rdzv.sync.settings import ModeName, Sync
from rdzv.worker.settings import Settings

AnyTrainer = TypeVar("AnyTrainer")


def elastic(
    trainer: AnyTrainer,
    *,
    sync: ModeName | Sync = "exact",
    standby: Literal["auto", "off"] = "auto",
    run: str | None = None,
    directory: str | Path = "outputs",
    checkpoint_every_seconds: float = 60,
) -> AnyTrainer:
    """Make the `train()` of a `transformers.Trainer` elastic, and give that Trainer back. See docs/own-script.md.

    The keywords are those of `Settings`.
    """
    explain_errors()
    transformers = sys.modules.get("transformers")
    if not (transformers and isinstance(trainer, transformers.Trainer)):
        raise RdzvError(
            f"rdzv.elastic takes a transformers.Trainer, and not a {type(trainer).__module__}."
            f"{type(trainer).__name__}. For any other trainer, see rdzv.keep_checkpoint in docs/own-script.md."
        )
    from rdzv.integrations.trainer import private

    private.require_known(trainer)
    _refuse_what_cannot_work(trainer)
    from rdzv.integrations.trainer.loop import Loop

    settings = Settings(
        steps=1,  # the Trainer works that out in `train`
        sync=sync if isinstance(sync, Sync) else Sync(mode=sync),
        standby=standby,
        run=run,
        directory=directory,
        checkpoint_every_seconds=checkpoint_every_seconds,
    )
    private.take_over(trainer, lambda call: Loop(call, settings).run())
    return trainer


def _refuse_what_cannot_work(trainer: Any) -> None:
    args = trainer.args
    if args.deepspeed or trainer.is_deepspeed_enabled:
        raise refusal_of_sharding("deepspeed")
    if args.fsdp or trainer.is_fsdp_enabled:
        raise refusal_of_sharding("fsdp")
    if args.parallelism_config or trainer.is_distributed_loading_by_transformers:
        raise refusal_of_sharding("parallelism_config")
    if args.auto_find_batch_size:
        raise RdzvError("rdzv.elastic cannot use auto_find_batch_size, which gives each PC its own batch. Set a size.")
    if any(word in args.optim for word in ("lomo", "layerwise")):
        raise RdzvError(
            f"rdzv.elastic cannot use optim={args.optim.value}, which updates the weights before the PCs have "
            "summed their gradients. Choose another optimizer."
        )
    if trainer.accelerator.distributed_type != "NO":
        fix = (
            f"torchrun did not find that call in your script, so set {ELASTIC_VARIABLE}=1 for it."
            if "RDZV_LAUNCH" in os.environ
            else "Start the script with plain python, or with torchrun --rdzv_backend=etcd."
        )
        raise RdzvError(f"Accelerate started a process group before the call of rdzv.elastic. {fix}")
