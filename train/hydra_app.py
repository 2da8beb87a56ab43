"""Starting Hydra, and turning its complaints into one clear message."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf

import rdzv

# A wheel has conf/ inside this package; a checkout has it beside.
_HERE = Path(__file__).resolve().parent
CONF = _HERE / "conf" if (_HERE / "conf").is_dir() else _HERE.parent / "conf"


def run_with_hydra(main: Callable[[DictConfig], None]) -> None:
    sys.path.insert(0, str(Path.cwd()))  # a user's task may lie in the working folder
    os.environ["HYDRA_FULL_ERROR"] = "1"  # else Hydra prints errors itself, and torchrun never hears of them
    started = False

    def start(composed: DictConfig) -> None:
        nonlocal started
        started = True
        main(composed)

    try:
        hydra.main(str(CONF), "config", version_base="1.3")(start)()
    except (HydraException, yaml.YAMLError, OSError, ValueError) as error:
        if started:
            raise
        raise rdzv.RdzvError(_explain(error)) from error


def _explain(error: Exception) -> str:
    message = str(error).partition("Config search path:")[0].strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group} called {name!r}. Choose from: {', '.join(error.options)}."
    if mistyped := re.match(r"Could not override '([^']+)'\.\nTo append", message):
        key = mistyped[1]
        close = difflib.get_close_matches(key, sorted(_known_keys() - {key}), n=1)
        hint = f"Did you mean {close[0]}?" if close else "--help lists the settings."
        return f"There is no setting {key} in this configuration. {hint} (To add a new key, write +{key}=...)"
    return message.partition("\nSee https://")[0] + "\nSettings are written key=value; --help lists them."


def _known_keys() -> set[str]:
    keys = set()
    for path in CONF.rglob("*.yaml"):
        prefix = "" if path.parent.name in (CONF.name, "experiment") else f"{path.parent.name}."
        keys |= {prefix + key for key, _ in flatten(OmegaConf.to_container(OmegaConf.load(path)))}
    return keys | {path.name for path in CONF.iterdir() if path.is_dir()}


def flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts, under dotted keys."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
