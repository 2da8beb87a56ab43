"""`modes.py OVERRIDES`, for two workers: one run of 12 steps, which is resumed in one `parallel` mode after another."""

import sys

from train.hydra_app import run_with_hydra
from train.main import main

LEGS = [("pipeline", 2), ("pipeline", 7), ("fsdp", 10), ("tensor", 12)]

if __name__ == "__main__":
    overrides = sys.argv[1:]
    for mode, steps in LEGS:
        sys.argv[1:] = [*overrides, f"parallel={mode}", f"trainer.steps={steps}"]
        run_with_hydra(main)
