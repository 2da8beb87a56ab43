"""The trained weights that a script is given: those of a run, or a file from `rdzv export`."""

import argparse
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

import rdzv


class Trained(NamedTuple):
    name: str  # as the user gave it
    path: Path  # a safetensors file
    metadata: dict[str, str]  # from the task's `weights_metadata`. It may come from another machine, so it is only data


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--best", action="store_true", help="the checkpoint with the best value of trainer.monitor")
    parser.add_argument("--dir", default="outputs", help="the run's output_dir")
    parser.add_argument("--endpoint", metavar="HOST:PORT", help="the coordinator; by default the one used last")
    parser.add_argument("--base", help="the pretrained model's name or folder, if it is not where the run found it")


def find_trained(name: str, options: argparse.Namespace) -> Trained:
    """`options` are those of `add_run_options`."""
    if any(Path(name, config).expanduser().is_file() for config in ("config.json", "adapter_config.json")):
        raise rdzv.RdzvError(f"{name} is a model's folder, which transformers or peft loads. Here, name the run.")
    if not name.endswith(".safetensors"):
        path = rdzv.fetch_weights(name, Path(options.dir).expanduser(), best=options.best, endpoint=options.endpoint)
    elif options.best:
        raise rdzv.RdzvError(f"--best chooses among a run's checkpoints, but {name} is a file. Name the run.")
    else:
        path = Path(name).expanduser()
    try:
        with safe_open(path, "np") as file:
            return Trained(name, path, file.metadata() or {})
    except (OSError, SafetensorError) as error:
        raise rdzv.RdzvError(f"Cannot read {path}: {error}. `rdzv export` writes such a file.") from error
