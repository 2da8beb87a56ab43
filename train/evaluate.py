"""Evaluate a run's newest checkpoint, or an exported file, on this machine. Give it the task's settings too.

python train/evaluate.py trainer.init_from=RUN task=text task.path=notes.txt
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from omegaconf import DictConfig
from torch import Tensor

import rdzv
from train.config import Config, ParallelConfig
from train.hydra_app import run_with_hydra
from train.loop import Trainer
from train.preparation.fitting import fit_loaders
from train.reporting.reporter import describe


class Totals:
    """What a step does with the metrics of its micro-batches, for one process outside a run."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._weights: dict[str, float] = defaultdict(float)
        self._rows: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, metrics: Mapping[str, Tensor | rdzv.PerSample | None], weight: float) -> None:
        if not weight:  # the mean over no samples is NaN
            return
        for name, value in metrics.items():
            if isinstance(value, rdzv.PerSample):
                self._rows[name].append(value.rows.to("cpu", copy=True))
            elif value is not None:
                self._sums[name] += weight * float(value)
                self._weights[name] += weight

    def means(self) -> dict[str, float]:
        return {name: self._sums[name] / self._weights[name] for name in sorted(self._sums)}

    def per_sample(self) -> dict[str, Tensor]:
        return {name: torch.cat(rows) for name, rows in self._rows.items()}


def main(composed: DictConfig) -> None:
    config = Config.check(composed)
    if not config.trainer.init_from:
        raise rdzv.RdzvError("Name the weights: trainer.init_from=RUN, or trainer.init_from=FILE.safetensors")
    trainer = Trainer(config.model_copy(update={"parallel": ParallelConfig(mode="data")}))
    loader = trainer.setup.validation_loader
    if loader is None:
        raise rdzv.RdzvError("This task's build_data gives no validation data.")
    fit_loaders(trainer.setup, trainer.strategy)
    totals = Totals()
    micro_batches = loader.batches(1, rdzv.Share(), skip_bad_samples=config.trainer.skip_bad_samples)
    with trainer.summary.recording(totals.add) as record:
        trainer.measure(trainer.strategy.whole_model.eval(), micro_batches, record)
    per_sample = totals.per_sample()
    print(describe(totals.means() | (trainer.summary.compute(per_sample) if per_sample else {})))
    if math.isnan(totals.means().get("loss", 0)) and not config.trainer.skip_bad_samples:
        rdzv.say("If some samples cause that NaN, trainer.skip_bad_samples=N names them and leaves them out.")
    for tag, value in trainer.summary.reports.items():
        if isinstance(value, str):
            rdzv.say(f"{tag}:\n{value}")
        elif isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1):
            print(f"{tag} {float(value):.4f}")


if __name__ == "__main__":
    rdzv.explain_errors()
    run_with_hydra(main)
