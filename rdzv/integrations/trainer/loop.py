"""Trainer's loop, as steps of a Replica. Each line that touches the model calls the Trainer's own method."""

from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

from rdzv.base.console import say
from rdzv.data.seeds import reseed
from rdzv.formats.snapshot import Stateful
from rdzv.integrations.trainer.batches import Batches, Work
from rdzv.integrations.trainer.best import BestWeights
from rdzv.integrations.trainer.evaluation import Evaluation, curves, replaced
from rdzv.integrations.trainer.flow import Flow
from rdzv.integrations.trainer.identity import settings_of
from rdzv.integrations.trainer.private import Internals, TrainCall
from rdzv.integrations.trainer.replica import TrainerReplica
from rdzv.worker.checkpoints.state import RECORDS
from rdzv.worker.settings import Settings
from rdzv.worker.step import Step

LOGGED_AT_EVERY_STEP = ("loss", "learning_rate", "grad_norm")


class Loop:
    def __init__(self, call: TrainCall, chosen: Settings) -> None:
        trainer = self._trainer = call.trainer
        self._ignore_keys = call.ignore_keys
        self._chosen = chosen
        trainer.accelerator.free_memory()
        if trainer.accelerator.scaler:  # which would skip a step that overflows, where a Replica repeats it
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", enabled=False)
        torch.manual_seed(trainer.args.seed)  # the sampler takes its seed from here
        dataloader = trainer.get_train_dataloader()
        self._internals = Internals(call, dataloader)
        self._batches = Batches(trainer, dataloader, self._internals)
        self._best = BestWeights(trainer)
        self._flow = Flow(trainer, self._internals, self._batches, self._best)
        self._begun_step = 0
        self._begun_epoch = -1

    def run(self) -> Any:
        trainer, flow, steps = self._trainer, self._flow, self._internals.steps
        self._reseed("start")
        flow.call("on_train_begin")
        settings = settings_of(trainer, self._chosen, steps, self._batches)
        replica = TrainerReplica(self._state(), settings, flow.is_evaluation_scheduled, trainer.state.global_step)
        with replica as self._replica:
            batch = trainer.args.train_batch_size * trainer.args.gradient_accumulation_steps
            say(f"Run {replica.run}: {steps} steps of {batch} samples, on {trainer.args.device}.")
            has_had_steps = False
            for step in replica.steps():
                has_had_steps = True
                if replica.is_running_dry:
                    self._compute(step)
                elif self._meets_requests_first(step):
                    step.commit()
                elif step.is_evaluation:
                    self._evaluate(step)
                else:
                    self._learn(step)
            if not has_had_steps:
                say(
                    f"Warning: nothing was trained here. The model has the weights of step {replica.steps_done} of "
                    "that run. For another experiment, give it another output_dir, or torchrun another --rdzv_id."
                )
            self._reseed("end")
            flow.grant(replica.granted)
            flow.finish()
        return self._internals.finish(flow.started, self._best.put_in_place if self._best else None)

    def _state(self) -> dict[str, Stateful]:
        trainer = self._trainer
        state = {"model": trainer.model, "optimizer": trainer.optimizer.optimizer, "scheduler": trainer.lr_scheduler}
        if getattr(trainer.args, "sync_ref_model", False):  # TRL then moves the reference towards the model
            state["reference"] = _NotTrained(trainer.ref_model)
        return state | self._batches.state | {"best": self._best, RECORDS: self._flow}

    def _meets_requests_first(self, step: Step) -> bool:
        if granted := self._replica.granted:
            with self._replica.unwatched():
                self._reseed("requests", self._replica.steps_done)
                self._flow.grant(granted)
        return step._request(self._flow.requests)

    def _learn(self, step: Step) -> None:
        if self._begun_step != step.number:  # else it has come again
            self._begin(step.number)
        if (work := self._compute(step)) is None:
            return
        trainer, internals, state = self._trainer, self._internals, self._trainer.state
        self._reseed("update", step.number)
        internals.add_loss(step.metrics["loss"])
        for batch in work.loaded:
            internals.count_tokens(batch)
        if work.loaded:
            trainer.current_flos += sum(map(trainer.floating_point_ops, work.loaded)) * work.pieces / len(work.loaded)
        trainer.accelerator.sync_gradients = True
        self._call(*["on_substep_end"] * (work.pieces - 1))
        norm = internals.clip()
        self._call("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        rate = internals.learning_rate()
        if not isinstance(trainer.lr_scheduler, ReduceLROnPlateau | GreedyLR):  # those follow the evaluations
            trainer.lr_scheduler.step()
        state.global_step, state.epoch = step.number, self._batches.epochs_after(step.number)
        logged = len(state.log_history)
        with self._replica.unwatched():
            self._flow.step_done(float(norm), rate)
        own = {name: value for logs in state.log_history[logged:] for name, value in curves(logs).items()}
        own = {name: value for name, value in own.items() if name not in LOGGED_AT_EVERY_STEP}
        for name, value in (own | {"lr": rate, "grad_norm": float(norm)}).items():
            self._replica.log(f"train/{name}", value)

    def _begin(self, number: int) -> None:
        self._begun_step = number
        with self._replica.unwatched():
            self._reseed("begin", number)
            self._flow.advance(cannot_wait=True)
            if number == 1 and self._trainer.args.eval_on_start:
                self._internals.evaluate_at_start()
            if (epoch := self._batches.epoch_of(number)) != self._begun_epoch:
                self._begun_epoch = epoch
                self._flow.call("on_epoch_begin")
            self._flow.call("on_step_begin")

    def _compute(self, step: Step) -> Work | None:
        """None if the step will come again."""
        trainer, work = self._trainer, self._batches.work(step)
        self._replica.samples, trainer.current_gradient_accumulation_steps = work.samples, work.pieces
        trainer.optimizer.train()
        if not work.numbers:
            self._internals.model.train()  # as `training_step` does
        backward, scale = trainer.accelerator.backward, step.loss_scale
        scaled = backward if scale == 1 else lambda loss, **named: backward(loss * scale, **named)
        with replaced(trainer.accelerator, "backward", scaled):
            for number, (batch, samples) in zip(work.numbers, work.own, strict=False):
                self._reseed("model", step.number, number)
                is_last = trainer.accelerator.sync_gradients = number == work.numbers[-1]
                weight = samples / work.samples
                step._add_piece(partial(self._mean_loss, batch, work.items, weight), weight, is_last)
        return work if step.commit() else None

    def _mean_loss(self, batch: Any, items: Any, weight: float) -> torch.Tensor:
        """`training_step` gives this micro-batch's part of the step's loss. With no label at all, that may be NaN."""
        loss: torch.Tensor = self._trainer.training_step(self._internals.model, batch, items).detach()
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32)) / weight
        return loss.nan_to_num(0, torch.inf) if self._trainer.args.logging_nan_inf_filter else loss

    def _evaluate(self, step: Step) -> None:
        trainer = self._trainer
        with self._replica.unwatched():
            self._reseed("evaluation", step.number)
            if trainer.control.should_evaluate:
                trainer.model.eval()
                trainer.optimizer.eval()  # on every worker, as this moves the weights of a schedule-free one
                if step.share(1):
                    Evaluation.run(trainer, self._ignore_keys).send(step)
        if step.commit():
            with self._replica.unwatched():
                self._reseed("evaluated", step.number)
                self._flow.evaluated(Evaluation.received(step))

    def _call(self, *events: str) -> None:
        with self._replica.unwatched():
            for event in events:
                self._flow.call(event)

    def _reseed(self, *place: int | str) -> None:
        reseed(self._trainer.args.seed, *place, device=self._trainer.args.device)


class _NotTrained:
    """A module that is saved and healed, and whose parameters get no gradients."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def state_dict(self) -> dict[str, Any]:
        return self._module.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._module.load_state_dict(state)
