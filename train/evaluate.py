"""Evaluate a run's newest checkpoint, or an exported file, on this machine. Give it the task's settings too.

python train/evaluate.py trainer.init_from=RUN task=text task.path=notes.txt
"""

from collections import defaultdict

import torch
from omegaconf import DictConfig

import rdzv
from train.config import Config
from train.hydra_app import run_with_hydra
from train.loop import Trainer
from train.progress import describe


@torch.no_grad()
def main(composed: DictConfig) -> None:
    config = Config.check(composed)
    if not config.trainer.init_from:
        raise rdzv.RdzvError("Name the weights: trainer.init_from=RUN, or trainer.init_from=FILE.safetensors")
    trainer = Trainer(config)
    if trainer.settings.evaluate_every is None:
        raise rdzv.RdzvError("This task's build_data gives no validation data.")
    trainer.model.eval()
    sums: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for batch, weight, _ in trainer.validation_loader.batches(1, rdzv.Share()):
        with trainer.hardware.autocast():
            loss, metrics = trainer.task.loss(trainer.model, batch)
        for name, value in {**metrics, "loss": loss}.items() if weight else ():
            sums[name] += weight * float(value)
            weights[name] += weight
    print(describe({name: sums[name] / weights[name] for name in sorted(sums)}))


if __name__ == "__main__":
    rdzv.explain_errors()
    run_with_hydra(main)
