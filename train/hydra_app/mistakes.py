"""Turning one of Hydra's errors into a message that says what to type."""

import difflib
import re
import sys
from pathlib import Path
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.errors import MissingConfigException
from omegaconf import OmegaConf

import rdzv
from train.config import flatten
from train.identity.added_keys import ADDED


def explain_mistake(error: Exception, conf: Path, config_name: str) -> str:
    message = str(error).partition("Config search path:")[0].strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group} called {name!r}. Choose from: {', '.join(error.options)}."
    if mistyped := re.match(r"Could not override '([^']+)'\.\nTo append", message):
        key = mistyped[1]
        known = sorted(_known_keys(conf, config_name) - {key})
        same_ending = [each for each in known if each.rpartition(".")[2] == key.rpartition(".")[2]]
        close = same_ending or difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else "--help lists the settings."
        return f"There is no setting {key} in this configuration. {hint} (To add a new key, write +{key}=...)"
    return message.partition("\nSee https://")[0] + "\nSettings are written key=value; --help lists them."


def _known_keys(conf: Path, config_name: str) -> set[str]:
    def read(path: Path) -> Any:
        return OmegaConf.to_container(OmegaConf.create(rdzv.read_text(path)))

    root = read(conf / f"{config_name}.yaml")
    groups = [group for each in root.pop("defaults") if isinstance(each, dict) for group in each if " " not in group]
    keys = {*groups, *flatten(root)}
    own_conf = get_args_parser().parse_args().config_dir
    folders = [conf, Path(own_conf)] if own_conf else [conf]
    for group in groups:
        files = [path for folder in folders for path in (folder / group).glob("*.yaml")]
        chosen = [path for path in files if f"{group}={path.stem}" in sys.argv]
        for path in chosen if chosen or group == "experiment" else files:
            is_global = group == "experiment" or rdzv.read_text(path).startswith("# @package _global_")
            keys.update(flatten(read(path), "" if is_global else f"{group}."))
    return {key for key in keys if ADDED not in key.split(".")}
