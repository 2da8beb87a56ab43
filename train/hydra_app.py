"""Starting Hydra, and turning its complaints into one clear message."""

import argparse
import difflib
import io
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf

import rdzv
from train.sweep import present_job

# A wheel has conf/ inside this package; a checkout has it beside.
_HERE = Path(__file__).resolve().parent
CONF = _HERE / "conf" if (_HERE / "conf").is_dir() else _HERE.parent / "conf"


def run_with_hydra(main: Callable[[DictConfig], None], config_name: str = "config") -> None:
    sys.path.insert(0, str(Path.cwd()))  # a user's task may lie in the working folder
    os.environ["HYDRA_FULL_ERROR"] = "1"  # else Hydra prints errors itself, and torchrun never hears of them
    # Python 3.14 checks that each help text is a string, and one of Hydra's is not.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined, unused-ignore]
    # argparse refuses --multirun between two overrides.
    sys.argv[1:] = sorted(map(_quoted_if_needed, sys.argv[1:]), key=lambda each: each not in ("--multirun", "-m"))
    _read_yaml_as_saved()
    failures: list[Exception] = []

    def start(composed: DictConfig) -> None:
        try:
            if all(isinstance(failure, rdzv.Diverged) for failure in failures):  # a sweep goes on after that
                main(composed)
        except Exception as error:  # kept from Hydra, which would add a banner and its own frames
            failures.append(error)
            if isinstance(error, rdzv.Diverged) and (job := present_job()):
                rdzv.say(f"The sweep's run with {job.label} has failed: {error}")

    try:
        hydra.main(str(CONF), config_name, version_base="1.3")(start)()
    except (HydraException, yaml.YAMLError, OSError, ValueError) as error:
        raise rdzv.RdzvError(_explain(error, config_name)) from error
    if failures:
        raise failures[-1]


def _read_yaml_as_saved() -> None:
    """Hydra opens a file as UTF-8, and misses a `# @package` line behind a BOM. Its plugins are loaded first."""
    Plugins.instance()
    source = sys.modules["hydra._internal.core_plugins.file_config_source"]
    source.open = lambda path, **_: io.StringIO(rdzv.read_text(path))  # type: ignore[attr-defined]


def _quoted_if_needed(argument: str) -> str:
    """Hydra's grammar trips over accents, brackets and commas in a path, and shells eat the quotes that it wants."""
    key, _, value = argument.partition("=")
    if key.startswith("-") or not value:
        return argument
    is_odd_path = re.search(r"[^\w./-]", value, re.ASCII) and os.path.exists(os.path.expanduser(value))
    with suppress(HydraException):
        OverridesParser.create().parse_override(argument)
        if not is_odd_path:
            return argument
    if value[0] in "[{'\"" and not is_odd_path:
        return argument  # meant for the grammar, whose complaint is then the right one
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"


def _explain(error: Exception, config_name: str) -> str:
    message = str(error).partition("Config search path:")[0].strip()
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"There is no {group} called {name!r}. Choose from: {', '.join(error.options)}."
    if mistyped := re.match(r"Could not override '([^']+)'\.\nTo append", message):
        key = mistyped[1]
        known = sorted(_known_keys(config_name) - {key})
        same_ending = [each for each in known if each.rpartition(".")[2] == key.rpartition(".")[2]]
        close = same_ending or difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else "--help lists the settings."
        return f"There is no setting {key} in this configuration. {hint} (To add a new key, write +{key}=...)"
    return message.partition("\nSee https://")[0] + "\nSettings are written key=value; --help lists them."


def _known_keys(config_name: str) -> set[str]:
    def read(path: Path) -> Any:
        return OmegaConf.to_container(OmegaConf.create(rdzv.read_text(path)))

    root = read(CONF / f"{config_name}.yaml")
    groups = [group for each in root.pop("defaults") if isinstance(each, dict) for group in each if " " not in group]
    keys = {*groups, *(key for key, _ in flatten(root))}
    for group in groups:
        for path in (CONF / group).glob("*.yaml"):
            keys |= {key for key, _ in flatten(read(path), "" if group == "experiment" else f"{group}.")}
    return keys


def flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts, under dotted keys."""
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
