"""One worker runs `trainer.evaluate`, whatever a subclass has made of it. Then all hear what it had to say."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from rdzv.worker.per_sample import PerSample
from rdzv.worker.step import Step

HELD_BACK = {"on_log": "logs", "on_evaluate": "metrics"}  # each event, and the keyword that it brings
NOT_CURVES = ("epoch", "step", "runtime", "per_second", "preparation_time")
_ROWS = "evaluation"


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    events: list[tuple[str, dict[str, Any]]]
    history: list[dict[str, Any]]  # the new entries of `log_history`

    @staticmethod
    def run(trainer: Any, ignore_keys: list[str] | None) -> "Evaluation":
        """It leaves no trace in the Trainer or its callbacks, as the step may come again."""
        handler, control, history = trainer.callback_handler, trainer.control, trainer.state.log_history
        call_event, length = handler.call_event, len(history)
        events: list[tuple[str, dict[str, Any]]] = []

        def hold_back(event: str, args: Any, state: Any, control: Any, **named: Any) -> Any:
            if event not in HELD_BACK:
                return call_event(event, args, state, control, **named)
            events.append((event, dict(named[HELD_BACK[event]])))
            return control

        try:
            with replaced(handler, "call_event", hold_back):
                trainer.control = copy.copy(control)
                return Evaluation(trainer.evaluate(ignore_keys=ignore_keys), events, history[length:])
        finally:
            trainer.control = control
            del history[length:]

    def send(self, step: Step) -> None:
        whole = PerSample(torch.frombuffer(bytearray(as_json(self).encode()), dtype=torch.uint8))
        step.measure(
            {name.removeprefix("eval_"): value for name, value in curves(self.metrics).items()} | {_ROWS: whole}
        )

    @staticmethod
    def received(step: Step) -> "Evaluation | None":
        rows = step.per_sample.get(_ROWS)
        return None if rows is None else Evaluation(*json.loads(rows.numpy().tobytes()))

    @contextmanager
    def standing_in(self, trainer: Any) -> Iterator[None]:
        """For the next call of `trainer.evaluate`. Any that a callback makes after that is a real one."""
        evaluate, replays = trainer.evaluate, [self._replay]

        def replay_once(*given: Any, **named: Any) -> Any:
            return replays.pop()(trainer) if replays else evaluate(*given, **named)

        with replaced(trainer, "evaluate", replay_once):
            yield

    def _replay(self, trainer: Any) -> dict[str, Any]:
        metrics, events, history = copy.deepcopy(self)
        trainer.state.log_history += history
        for event, values in events:
            trainer.control = getattr(trainer.callback_handler, event)(
                trainer.args, trainer.state, trainer.control, values
            )
            if event == "on_evaluate":
                metrics |= values  # a callback may add the metric that chooses the best model
        return metrics


def curves(logs: dict[str, Any]) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in logs.items()
        if isinstance(value, int | float) and not name.endswith(NOT_CURVES)
    }


def as_json(value: Any) -> str:
    """Metrics may hold anything."""
    return json.dumps(value, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each))


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)
