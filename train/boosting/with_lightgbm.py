"""LightGBM. In its data-parallel mode every worker listens on a port, and knows those of all others."""

import socket
from types import SimpleNamespace
from typing import Any

import lightgbm
import numpy as np

from train.boosting.libraries import AfterRound, Array, Features, Problem, Wiring

_said: list[str] = []
lightgbm.register_logger(SimpleNamespace(info=_said.append, warning=_said.append))


def try_out(problem: Problem) -> None:
    grow(problem._replace(parameters=problem.parameters | {"verbosity": 0}), None, b"", 1, lambda *_: None)
    if unknown := [line.rpartition("] ")[2] for line in _said if "Unknown parameter" in line]:
        raise ValueError(unknown[0])


def contact(address: str, rank: int, size: int) -> Any:
    with socket.socket() as probe:
        probe.bind((address, 0))
        return [address, probe.getsockname()[1]]


def grow(problem: Problem, wiring: Wiring | None, booster: bytes, rounds: int, after: AfterRound) -> None:
    objective = {0: "regression", 2: "binary"}.get(problem.classes, "multiclass")
    parameters = {"objective": objective, "seed": problem.seed, "metric": "None", "verbosity": -1}
    parameters |= ({"num_class": problem.classes} if problem.classes > 2 else {}) | problem.parameters
    if wiring:
        # Without its rank, a worker would look for its own address among the machine's adapters.
        machines = [*(f"{address}:{port}" for address, port in wiring.contacts), f"rank={wiring.rank}"]
        parameters = {"tree_learner": "data"} | parameters
        parameters |= {"machines": ",".join(machines), "num_machines": len(wiring.contacts), "pre_partition": True}
        parameters |= {"local_listen_port": wiring.contacts[wiring.rank][1]}

    categorical = [index for index, categories in enumerate(problem.features) if categories]
    sets = {"train": lightgbm.Dataset(*problem.parts["train"], categorical_feature=categorical)}
    sets |= {name: sets["train"].create_valid(*rows) for name, rows in problem.parts.items() if name != "train"}
    predictions: dict[str, Array] = {}

    def remember(predicted: Array, dataset: lightgbm.Dataset) -> list[Any]:
        """As a metric, it is given what LightGBM keeps up to date anyway."""
        predictions[next(name for name, each in sets.items() if each is dataset)] = predicted
        return []

    lightgbm.train(
        parameters,
        sets["train"],
        rounds,
        valid_sets=list(sets.values()),
        feval=remember,
        init_model=lightgbm.Booster(model_str=booster.decode()) if booster else None,
        keep_training_booster=True,
        callbacks=[lambda round_: after(predictions, lambda: round_.model.model_to_string().encode())],
    )


def predict(booster: bytes, rows: Array, features: Features) -> Array:
    return np.asarray(lightgbm.Booster(model_str=booster.decode()).predict(rows))
