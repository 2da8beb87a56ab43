"""What a Trainer does between two steps: its callbacks, and the logs, evaluations and saves that they ask for.

Every worker knows Trainer's own schedule. Whatever a callback asks for beyond that may be known on one worker only. So
it becomes a `Request`, which rides on the next step's exchange, and nobody acts on it before all have heard it.
"""

import copy
import json
import time
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from transformers import DefaultFlowCallback, TrainerControl
from transformers.trainer_callback import ExportableState

from rdzv.base.console import warn
from rdzv.formats.manifest import Request
from rdzv.integrations.trainer.batches import Batches
from rdzv.integrations.trainer.best import BestWeights
from rdzv.integrations.trainer.evaluation import Evaluation, as_json
from rdzv.integrations.trainer.private import Internals

FLAGS = {
    Request.STOP: "should_training_stop",
    Request.END_EPOCH: "should_epoch_stop",
    Request.EVALUATE: "should_evaluate",
    Request.SAVE: "should_save",
    Request.LOG: "should_log",
}
ENDS_EPOCH = Request.STOP | Request.END_EPOCH
COUNTS = ("global_step", "epoch", "total_flos", "num_input_tokens_seen", "best_metric", "best_global_step")


class Flow:
    """It is also the state of all that, so that a worker which is healed or resumed goes on at the same place."""

    def __init__(self, trainer: Any, internals: Internals, batches: Batches, best: BestWeights) -> None:
        self._trainer = trainer
        self._internals = internals
        self._batches = batches
        self._best = best
        self.started = time.time()
        self.requests = Request.NONE  # of this worker, and not granted yet
        self._evaluation: Evaluation | None = None  # after this step
        self._begin_after_step(norm=None, rate=None)
        self._is_pending = False

    def call(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(trainer.callback_handler, event)(trainer.args, trainer.state, trainer.control)

    def is_evaluation_scheduled(self, step: int) -> bool:
        return Request.EVALUATE in self._scheduled(step, self._is_last_in_epoch(step))

    def step_done(self, norm: float, rate: float) -> None:
        self._begin_after_step(norm, rate)
        self.call("on_step_end")
        self.advance()

    def grant(self, granted: Request) -> None:
        self.requests &= ~granted
        if new := granted & ~self._granted:
            self._granted |= new
            self._flags |= new
            self._is_pending = True
            self.advance()

    def evaluated(self, evaluation: Evaluation | None) -> None:
        """None if the worker whose turn it was saw no call for one."""
        self._has_had_evaluation, self._evaluation, self._is_pending = True, evaluation, True
        self._trainer.control.should_evaluate = evaluation is not None
        self.advance()

    def advance(self, cannot_wait: bool = False) -> None:
        """As far as it goes without the others' word on a request or on an evaluation."""
        while self._is_pending:
            self._turn_flags_into_requests()
            if self.requests and not cannot_wait:
                return
            if Request.EVALUATE in self._flags and not (self._has_had_evaluation or cannot_wait):
                self._act(only=Request.LOG)
                return
            self._act(only=~Request.NONE if self._evaluation else ~Request.EVALUATE)
            self._flags &= ~Request.EVALUATE
            self._turn_flags_into_requests()
            self._is_pending = self._ends_epoch and not self._has_ended_epoch
            if self._is_pending and (cannot_wait or not self.requests):
                self._end_epoch()

    def finish(self) -> None:
        """No exchange is left for a request to ride on."""
        self.grant(self.requests)
        self.advance(cannot_wait=True)

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        own = {name: getattr(self, f"_{name}") for name in _OWN}
        return {
            "json": as_json([{name: getattr(trainer.state, name) for name in (*COUNTS, "log_history")}, own]),
            "requests": [int(each) for each in (self.requests, self._granted, self._flags)],
            "losses": self._internals.sums(),
            "unlogged_flos": trainer.current_flos,
            "skipped": self._batches.skipped,
            "seconds": time.time() - self.started,
            "callbacks": {name: callback.state().get("attributes", {}) for name, callback in self._stateful().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer, (counts, own) = self._trainer, json.loads(state["json"])
        kept = self.requests if counts["global_step"] == trainer.state.global_step else Request.NONE
        vars(trainer.state).update({name: counts[name] for name in (*COUNTS, "log_history")})
        vars(self).update({f"_{name}": own[name] for name in _OWN})
        self._evaluation = Evaluation(*own["evaluation"]) if own["evaluation"] else None
        requests, self._granted, flags = map(Request, state["requests"])
        self.requests = requests | kept
        self._flags = flags & (~Request.STOP | self._granted)  # the run may have been given more steps
        self._internals.load_sums(state["losses"])
        trainer.current_flos, self._batches.skipped = state["unlogged_flos"], state["skipped"]
        self.started = time.time() - state["seconds"]
        for name, callback in self._stateful().items():
            vars(callback).update(state["callbacks"].get(name, {}))

    @property
    def _flags(self) -> Request:
        return _flags_of(self._trainer.control)

    @_flags.setter
    def _flags(self, flags: Request) -> None:
        for request, name in FLAGS.items():
            setattr(self._trainer.control, name, request in flags)

    @property
    def _ends_epoch(self) -> bool:
        return bool(self._granted & ENDS_EPOCH) or self._is_last_in_epoch(self._trainer.state.global_step)

    def _begin_after_step(self, norm: float | None, rate: float | None) -> None:
        self._norm, self._rate = norm, rate
        self._granted = Request.NONE
        self._is_pending = True
        self._has_ended_epoch = self._has_had_evaluation = False
        self._evaluation = None

    def _is_last_in_epoch(self, step: int) -> bool:
        return step >= self._internals.steps or not self._batches.steps_left_in_epoch(step)

    def _scheduled(self, step: int, ends_epoch: bool) -> Request:
        state, control, schedule = copy.copy(self._trainer.state), TrainerControl(), DefaultFlowCallback()
        state.global_step, state.epoch = step, self._batches.epochs_after(step)
        schedule.on_step_end(self._trainer.args, state, control)
        if ends_epoch:
            schedule.on_epoch_end(self._trainer.args, state, control)
        return _flags_of(control)

    def _turn_flags_into_requests(self) -> None:
        if flags := self._flags:
            agreed = self._granted | self._scheduled(self._trainer.state.global_step, self._ends_epoch)
            self.requests |= flags & ~agreed
            self._flags = flags & agreed

    def _act(self, only: Request) -> None:
        if not self._flags & only:
            return
        later = self._flags & ~only
        self._flags &= only
        replaying = self._evaluation.standing_in(self._trainer) if self._evaluation else nullcontext()
        with replaying, self._best.noting_saves():
            self._internals.log_evaluate_and_save(self._norm, self._rate, self.started)
        self._flags |= later

    def _end_epoch(self) -> None:
        step, batches = self._trainer.state.global_step, self._batches
        if Request.END_EPOCH in self._granted and "stream" in batches.state:
            warn("A callback has set should_epoch_stop, but a stream goes on with its next samples.")
        elif Request.END_EPOCH in self._granted:
            batches.skipped += batches.steps_left_in_epoch(step)
        if step < self._internals.steps and batches.epoch_of(step + 1) >= self._internals.epochs:
            self.requests |= Request.STOP & ~self._granted
        self._has_ended_epoch = True
        self.call("on_epoch_end")
        self._flags &= ~Request.END_EPOCH

    def _stateful(self) -> dict[str, Any]:
        callbacks = [each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        return {f"{number} {type(each).__name__}": each for number, each in enumerate(callbacks)}


_OWN = ("norm", "rate", "is_pending", "has_ended_epoch", "has_had_evaluation", "evaluation")


def _flags_of(control: Any) -> Request:
    return Request(sum(request for request, name in FLAGS.items() if getattr(control, name)))
