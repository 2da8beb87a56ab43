"""Telling the workers of a script that calls `rdzv.elastic` to start as if each were alone."""

import os
from collections.abc import Sequence

import torch

from rdzv.base.console import say
from rdzv.integrations.trainer.launching import ELASTIC_VARIABLE, GPUS_VARIABLE, calls_elastic
from rdzv.torchrun.script import Script


def prepare_if_elastic(script: Script, arguments: Sequence[str], workers: int) -> bool:
    """A lone Trainer takes the first GPU that it sees, so each of several workers sees only its own."""
    if not calls_elastic(script.path, arguments):
        return False
    os.environ[ELASTIC_VARIABLE] = "1"
    say("This script uses rdzv.elastic. Each worker starts alone, and meets the others in trainer.train().")
    if workers > 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ")
        os.environ[GPUS_VARIABLE] = visible or " ".join(map(str, range(torch.cuda.device_count())))
    return True
