"""The private names of `transformers.Trainer` that we use. tests/test_trainer_private.py checks them."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from packaging.version import Version

from rdzv.base.console import local_rank
from rdzv.base.errors import RdzvError

OLDEST, TOO_NEW = Version("5.27"), Version("6.dev0")
METHODS = {
    "_inner_training_loop": "batch_size args resume_from_checkpoint trial ignore_keys_for_eval",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_run_epoch": "model epoch",
    "_track_num_input_tokens": "inputs",
    "_clip_grad_norm": "model",
    "_get_grad_norm": "model grad_norm",
    "_get_learning_rate": "",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    "_evaluate": "trial ignore_keys_for_eval skip_scheduler",
    "_load_best_model": "",
    "_finalize_training": "trial num_train_samples start_time",
}
"""Each with its first parameters."""
REPLACED = ("_inner_training_loop", "_run_epoch")


class TrainCall(NamedTuple):
    """One call of `train`, which has done all that comes before Trainer's loop."""

    trainer: Any
    resume_from: str | None  # a folder of Trainer's own
    ignore_keys: list[str] | None


def require_known(trainer: Any) -> None:
    version, kind = transformers.__version__, type(trainer)
    if not (OLDEST <= Version(version) < TOO_NEW and all(map(_is_as_known, METHODS))):
        raise RdzvError(
            f'rdzv.elastic does not know transformers {version}. Run: pip install "transformers~={OLDEST}.0"'
        )
    subclasses = [each for each in kind.__mro__[: kind.__mro__.index(transformers.Trainer)] if each is not _TakenOver]
    if own := [f"{each.__name__}.{name}" for each in subclasses for name in REPLACED if name in vars(each)]:
        raise RdzvError(f"rdzv.elastic replaces Trainer's loop, so {own[0]} would never run. Use a callback for that.")
    if "_buffered_inputs" in vars(trainer):  # TRL's, for the micro-batches that are yet to come
        raise RdzvError(
            f"rdzv.elastic cannot share out the batches that {kind.__name__} generates. "
            "See rdzv.keep_checkpoint in docs/own-script.md."
        )


def take_over(trainer: Any, run_loop: Callable[[TrainCall], Any]) -> None:
    """Only this object changes, as other libraries patch the class. It trains on one device from now on."""
    if not isinstance(trainer, _TakenOver):
        kind = type(trainer)
        trainer.__class__ = type(kind.__name__, (_TakenOver, kind), {"__module__": kind.__module__})
    trainer._rdzv_run_loop = run_loop
    args = trainer.args
    args._n_gpu = min(args.n_gpu, 1)
    trainer._train_batch_size = args.train_batch_size
    args.distributed_state.process_index = args.distributed_state.local_process_index = local_rank()


class _TakenOver:
    args: Any
    _rdzv_run_loop: Callable[[TrainCall], Any]

    def train(self, resume_from_checkpoint: str | bool | None = None, *given: Any, **named: Any) -> Any:
        """A PC that has just joined has no checkpoint of Trainer's, and needs none. A killed one may have half."""
        saved = transformers.trainer_utils.sort_checkpoints(self.args.output_dir)
        whole = [each for each in saved if Path(each, transformers.trainer.TRAINER_STATE_NAME).exists()]
        is_half = Path(str(resume_from_checkpoint)) in map(Path, {*saved} - {*whole})
        if resume_from_checkpoint is True or is_half:
            resume_from_checkpoint = whole[-1] if whole else None
        return super().train(resume_from_checkpoint, *given, **named)  # type: ignore[misc]

    def hyperparameter_search(self, *_: Any, **__: Any) -> None:
        raise RdzvError("rdzv.elastic cannot run hyperparameter_search. Loop over your settings, with a Trainer each.")

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        return self._rdzv_run_loop(TrainCall(self, resume_from_checkpoint, ignore_keys_for_eval))


class Internals:
    """The parts of Trainer's loop that stay as they are, or as a subclass has made them."""

    def __init__(self, call: TrainCall, dataloader: Any) -> None:
        trainer = self._trainer = call.trainer
        self._ignore_keys = call.ignore_keys
        self.epochs, self.steps_per_epoch, _, self._samples, _, self.pieces_per_epoch, self.steps = (
            trainer.set_initial_training_values(trainer.args, dataloader)
        )
        trainer._init_training_state(self.steps, self.steps_per_epoch, self.epochs, call.resume_from, None)
        self.model = trainer._prepare_for_training(self.steps, dataloader, call.resume_from)[0]
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        step = trainer.state.global_step
        self.load_sums({"first": step, "logged_at": step, "logged": 0.0, "since": 0.0})

    def sums(self) -> dict[str, Any]:
        """Of the losses."""
        trainer = self._trainer
        steps = {"first": trainer._initial_global_step, "logged_at": trainer._globalstep_last_logged}
        return steps | {"logged": trainer._total_loss_scalar, "since": trainer._tr_loss.item()}

    def load_sums(self, sums: Mapping[str, Any]) -> None:
        trainer = self._trainer
        trainer._initial_global_step, trainer._globalstep_last_logged = sums["first"], sums["logged_at"]
        trainer._total_loss_scalar = sums["logged"]
        trainer._tr_loss = torch.tensor(sums["since"], dtype=torch.float64, device="cpu")

    def add_loss(self, loss: float) -> None:
        self._trainer._tr_loss += loss

    def count_tokens(self, batch: Any) -> None:
        self._trainer._track_num_input_tokens(batch)

    def clip(self) -> Any:
        """Gives the gradients' norm from before."""
        norm = self._trainer._clip_grad_norm(self.model) if self._trainer.args.max_grad_norm > 0 else None
        return self._trainer._get_grad_norm(self.model, grad_norm=norm)

    def learning_rate(self) -> float:
        return float(self._trainer._get_learning_rate())

    def log_evaluate_and_save(self, norm: float | None, rate: float | None, started: float) -> None:
        """Whichever of them `trainer.control` asks for."""
        trainer, epoch = self._trainer, int(self._trainer.state.epoch)
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss, norm, self.model, None, epoch, self._ignore_keys, started, learning_rate=rate
        )

    def evaluate_at_start(self) -> None:
        self._trainer._evaluate(None, self._ignore_keys, skip_scheduler=True)

    def finish(self, started: float, load_best: Callable[[], None] | None) -> Any:
        """Gives the result of `train`."""
        trainer = self._trainer
        if load_best:
            trainer._load_best_model = load_best
        try:
            return trainer._finalize_training(None, self._samples, started)
        finally:
            vars(trainer).pop("_load_best_model", None)


def _is_as_known(method: str) -> bool:
    found, known = getattr(transformers.Trainer, method, None), ["self", *METHODS[method].split()]
    return found is not None and list(inspect.signature(found).parameters)[: len(known)] == known
