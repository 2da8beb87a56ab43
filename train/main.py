"""Train a task, on this machine or under torchrun on several.

python train/main.py task=text optimizer.lr=1e-3
torchrun --rdzv_backend=etcd --rdzv_endpoint=MAC_IP:2379 --nnodes=1:8 train/main.py task=text
"""

from omegaconf import DictConfig

import rdzv
from train.config import Config
from train.hardware.memory import explaining_out_of_memory
from train.hydra_app import run_with_hydra
from train.loop import Trainer


def main(composed: DictConfig) -> None:
    config = Config.check(composed)
    with explaining_out_of_memory(config, holds_batches=False):
        trainer = Trainer(config)
    with explaining_out_of_memory(config, holds_batches=True):
        trainer.run()


if __name__ == "__main__":
    rdzv.explain_errors()
    run_with_hydra(main)
