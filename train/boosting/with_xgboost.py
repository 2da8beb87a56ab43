"""XGBoost. Its workers find each other through a tracker, which the first one runs."""

import warnings
from contextlib import nullcontext
from typing import Any

import numpy as np
import xgboost
from xgboost.callback import TrainingCallback
from xgboost.collective import CommunicatorContext
from xgboost.tracker import RabitTracker

from train.boosting.libraries import AfterRound, Array, Features, Problem, Wiring

_trackers: list[RabitTracker] = []  # one stops when it is freed


def try_out(problem: Problem) -> None:
    with warnings.catch_warnings(record=True) as said:
        grow(problem, None, b"", 1, lambda *_: None)
    if unknown := [line for each in said for line in str(each.message).splitlines() if "are not used" in line]:
        raise ValueError(unknown[0])


def contact(address: str, rank: int, size: int) -> Any:
    if rank > 0:
        return None
    _trackers.append(tracker := RabitTracker(size, address, sortby="task"))
    tracker.start()
    return tracker.worker_args()


def grow(problem: Problem, wiring: Wiring | None, booster: bytes, rounds: int, after: AfterRound) -> None:
    objective = {0: "reg:squarederror", 2: "binary:logistic"}.get(problem.classes, "multi:softprob")
    parameters = {"objective": objective, "seed": problem.seed, "tree_method": "hist"}
    parameters |= ({"num_class": problem.classes} if problem.classes > 2 else {}) | problem.parameters

    class Reporting(TrainingCallback):
        def after_iteration(self, model: xgboost.Booster, epoch: int, evals_log: Any) -> bool:
            # For a matrix that it has seen, XGBoost adds only the new trees to its last prediction.
            after({name: model.predict(each) for name, each in matrices.items()}, lambda: bytes(model.save_raw("ubj")))
            return False

    with CommunicatorContext(**wiring.contacts[0], dmlc_task_id=f"{wiring.rank:04}") if wiring else nullcontext():
        matrices = {
            name: _matrix(rows.features, problem.features, rows.targets) for name, rows in problem.parts.items()
        }
        earlier = _load(booster) if booster else None
        xgboost.train(parameters, matrices["train"], rounds, xgb_model=earlier, callbacks=[Reporting()])


def predict(booster: bytes, rows: Array, features: Features) -> Array:
    return np.asarray(_load(booster).predict(_matrix(rows, features)))


def _load(booster: bytes) -> xgboost.Booster:
    return xgboost.Booster(model_file=bytearray(booster))


def _matrix(rows: Array, features: Features, targets: Array | None = None) -> xgboost.DMatrix:
    types = ["c" if categories else "q" for categories in features]
    return xgboost.DMatrix(rows, targets, feature_types=types, enable_categorical=True)
