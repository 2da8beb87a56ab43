"""The process in which a library grows its trees. It is given orders, and answers, as lines of JSON.

A library that has lost a peer may wait for hours, or abort. So it runs where it can be killed, and without torch.
"""

import base64
import json
import os
import re
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from pydantic import BaseModel

from train.boosting.libraries import Array, Library, Problem, Rows, Wiring, use_library

ROWS_TRIED_OUT = 100
SMALLEST_CHANCE = 1e-15

Scores = dict[str, tuple[dict[str, float], int]]
"""For each part, its metrics and its number of rows."""


class GrowRequest(BaseModel):
    library: str
    parameters: dict[str, Any]
    seed: int
    validation: float
    features_file: Path
    targets_file: Path
    features: list[list[str] | None]
    classes: int
    address: str = ""
    rank: int = 0
    size: int = 1
    booster: str = ""  # in base64
    rounds: int
    scores_first: bool = False  # those of the booster as it is


def shard(order: GrowRequest) -> dict[str, Rows]:
    """Which rows are held out follows from the seed alone."""
    features, targets = (np.load(path, mmap_mode="r") for path in (order.features_file, order.targets_file))
    shuffled = np.random.RandomState(order.seed % 2**32).permutation(len(targets))
    held_out = min(max(1, round(order.validation * len(targets))), len(targets) - 2) if order.validation else 0
    parts = {"train": shuffled[held_out:]} | ({"val": shuffled[:held_out]} if held_out else {})
    own = {name: np.sort(rows[order.rank :: order.size]) for name, rows in parts.items()}
    return {name: Rows(features[rows], targets[rows]) for name, rows in own.items()}


def score(predicted: Array, targets: Array, classes: int) -> dict[str, float]:
    if not classes:
        errors = np.abs(predicted - targets, dtype=np.float64)
        return {"loss": float(errors @ errors) / len(errors), "absolute_error": float(errors.mean())}
    if predicted.ndim == 1:
        chances = np.where(targets == 1, predicted, 1 - predicted)
        is_right = chances > 0.5
    else:
        chances, is_right = predicted[np.arange(len(targets)), targets.astype(int)], predicted.argmax(1) == targets
    loss = -np.log(np.maximum(chances, SMALLEST_CHANCE)).mean(dtype=np.float64)
    return {"loss": float(loss), "accuracy": float(is_right.mean())}


def serve(order: GrowRequest, answer: Callable[[Any], None]) -> None:
    library, parts = use_library(order.library), shard(order)
    problem = Problem(order.parameters, order.seed, order.features, order.classes, parts)
    few = Rows(*(each[:ROWS_TRIED_OUT] for each in parts["train"]))
    _try_out(library, problem._replace(parts={"train": few}))
    orders = _listen()  # only now: on Windows, a thread that waits for input can hold up an import

    def report(predictions: dict[str, Array], get_booster: Callable[[], bytes]) -> None:
        rows = {name: parts[name].targets for name in predictions}
        answer({name: (score(predictions[name], each, order.classes), len(each)) for name, each in rows.items()})
        while orders.get() == "booster":
            answer(base64.b64encode(get_booster()).decode())

    answer(library.contact(order.address, order.rank, order.size) if order.size > 1 else None)
    contacts, booster = orders.get(), base64.b64decode(order.booster)
    if order.scores_first:
        report({"val": library.predict(booster, parts["val"].features, order.features)}, lambda: booster)
    library.grow(problem, Wiring(order.rank, contacts) if order.size > 1 else None, booster, order.rounds, report)


def _try_out(library: Library, problem: Problem) -> None:
    """Settings that can start a run but not resume one would end it at its first regroup."""
    library.try_out(problem)
    boosters: list[bytes] = []
    library.grow(problem, None, b"", 1, lambda _, get_booster: boosters.append(get_booster()))
    try:
        library.grow(problem, None, boosters[0], 1, lambda *_: None)
    except Exception as error:  # each library has its own
        advice = "with these settings it cannot go on from a checkpoint. Take back those that change the kind of model"
        raise ValueError(f"{advice}, such as trees.boosting. It says: {error}") from error


def _listen() -> SimpleQueue[Any]:
    orders: SimpleQueue[Any] = SimpleQueue()

    def read() -> None:
        for line in sys.stdin:
            orders.put(json.loads(line))
        os._exit(0)  # the worker has gone, wherever the library may be stuck

    threading.Thread(target=read, daemon=True).start()
    return orders


def main() -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):  # the worker finishes its round first
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # what a library prints is no answer
        try:
            serve(
                GrowRequest.model_validate_json(input()),
                lambda value: print(json.dumps([value]), file=answers, flush=True),
            )
        except Exception as error:  # each library has its own
            print(json.dumps(re.sub(r"^\[[\d:]+\] \S+ |\s*Stack trace.*", "", str(error), flags=re.S)), file=answers)
    os._exit(1)


if __name__ == "__main__":
    main()
