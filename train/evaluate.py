"""Evaluate a run's newest checkpoint, or an exported file, on this machine. Give it the task's settings too.

python train/evaluate.py trainer.init_from=RUN task=text task.path=notes.txt
"""

from collections import defaultdict

from omegaconf import DictConfig
from torch import Tensor

import rdzv
from train.config import Config, ParallelConfig
from train.hydra_app import run_with_hydra
from train.loop import Trainer
from train.reporting.reporter import describe


class WeightedMeans:
    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)

    def add(self, metrics: dict[str, Tensor], weight: float) -> None:
        if weight:  # the mean over no samples is NaN
            for name, value in metrics.items():
                self._sums[name] += weight * float(value)
                self._weights[name] += weight

    def result(self) -> dict[str, float]:
        return {name: self._sums[name] / self._weights[name] for name in sorted(self._sums)}


def main(composed: DictConfig) -> None:
    config = Config.check(composed)
    if not config.trainer.init_from:
        raise rdzv.RdzvError("Name the weights: trainer.init_from=RUN, or trainer.init_from=FILE.safetensors")
    trainer = Trainer(config.model_copy(update={"parallel": ParallelConfig(mode="data")}))
    loader = trainer.setup.validation_loader
    if loader is None:
        raise rdzv.RdzvError("This task's build_data gives no validation data.")
    means = WeightedMeans()
    trainer.measure(trainer.strategy.whole_model.eval(), loader.batches(1, rdzv.Share()), record=means.add)
    print(describe(means.result()))


if __name__ == "__main__":
    rdzv.explain_errors()
    run_with_hydra(main)
