"""The settings of train/trees.py as types. conf/trees.yaml says what each one means."""

import re
from itertools import product
from typing import Annotated, Any

from pydantic import Field, field_validator

import rdzv
from train.boosting.table import DataConfig
from train.config import CheckpointConfig, Count, RunConfig, Section

_TAKEN = {
    r"n_estimators|n_iter|max_iter|nrounds|num_(iteration|tree|(boost_)?round)s?": "trainer.steps counts the rounds",
    r"early_stopping\w*|n_iter_no_change": "a run does not stop early. Watch val/loss, and set trainer.steps",
    r"machines|num_machines?|local_(listen_)?port|port|workers|nodes": "the workers are connected for you",
    r"num_class(es)?|objective_type|app(lication)?|loss": "data.kind and trees.objective say what is predicted",
}


class RoundsConfig(Section):
    steps: Count
    compare: Annotated[int, Field(ge=0)]


class TreesConfig(RunConfig):
    trees: dict[str, Any]
    data: DataConfig
    trainer: RoundsConfig
    checkpoint: CheckpointConfig

    @field_validator("trees")
    @classmethod
    def _leaves_the_loop_alone(cls, trees: dict[str, Any]) -> dict[str, Any]:
        for key, (pattern, why) in product(trees, _TAKEN.items()):
            if re.fullmatch(pattern, key):
                raise rdzv.RdzvError(f"trees.{key} cannot be set: {why}.")
        return trees

    @property
    def library(self) -> str:
        return str(self.trees["library"])

    @property
    def parameters(self) -> dict[str, Any]:
        return {key: value for key, value in self.trees.items() if key != "library"}
