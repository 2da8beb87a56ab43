"""`legs.py OVERRIDES`, for two workers with fake GPUs: one run, which goes on in another way after each two steps."""

import os
import sys

from tests.workload.fake_gpu import prepare_for_fsdp
from train.hydra_app import run_with_hydra
from train.main import main

# The mode, and the second worker's device.
LEGS = [("pipeline", "fakegpu"), ("fsdp", "fakegpu"), ("tensor", "fakegpu"), ("fsdp", "cpu"), ("pipeline", "cpu")]

if __name__ == "__main__":
    prepare_for_fsdp()
    overrides = sys.argv[1:]
    for number, (mode, second) in enumerate(LEGS, 1):
        device = "fakegpu" if os.environ["RANK"] == "0" else second
        sys.argv[1:] = [*overrides, f"parallel={mode}", f"trainer.device={device}", f"trainer.steps={2 * number}"]
        run_with_hydra(main)
