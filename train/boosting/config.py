"""The settings of train/trees.py as types. conf/trees.yaml says what each one means."""

from typing import Annotated, Any

from pydantic import Field

from train.boosting.table import DataConfig
from train.config import CheckpointConfig, Count, RunConfig, Section


class RoundsConfig(Section):
    steps: Count
    compare: Annotated[int, Field(ge=0)]


class TreesConfig(RunConfig):
    trees: dict[str, Any]
    data: DataConfig
    trainer: RoundsConfig
    checkpoint: CheckpointConfig

    @property
    def library(self) -> str:
        return str(self.trees["library"])

    @property
    def parameters(self) -> dict[str, Any]:
        return {key: value for key, value in self.trees.items() if key != "library"}
