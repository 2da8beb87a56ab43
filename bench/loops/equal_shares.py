"""One worker of train/main.py, whose share of each batch does not depend on how busy the machine is."""

import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch

from rdzv.sync.speed.balance import Pace, Stopwatch


def work(arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)
    sys.argv[1:] = arguments
    with (
        log.open("w", encoding="utf-8") as output,
        redirect_stdout(output),
        redirect_stderr(output),
        patch.object(Stopwatch, "pace", Pace(per_piece=1)),
    ):
        runpy.run_module("train.main", run_name="__main__")
