"""Starting a script with the settings that Hydra composes from conf/ and the command line."""

import argparse
import io
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from omegaconf import DictConfig

import rdzv
from train.hydra_app.mistakes import explain_mistake
from train.hydra_app.sweep import present_job

# A wheel has conf/ inside train/; a checkout has it beside.
_TRAIN = Path(__file__).resolve().parents[1]
CONF = _TRAIN / "conf" if (_TRAIN / "conf").is_dir() else _TRAIN.parent / "conf"


def run_with_hydra(main: Callable[[DictConfig], None], config_name: str = "config") -> None:
    sys.path.insert(0, str(Path.cwd()))  # a user's task may lie in the working folder
    os.environ["HYDRA_FULL_ERROR"] = "1"  # else Hydra prints errors itself, and torchrun never gets them
    # Python 3.14 checks that each help text is a string, and one of Hydra's is not.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined, unused-ignore]
    # argparse refuses --multirun between two overrides.
    sys.argv[1:] = sorted(map(_quoted_if_needed, sys.argv[1:]), key=lambda each: each not in ("--multirun", "-m"))
    _read_yaml_in_any_encoding()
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
        raise rdzv.RdzvError(explain_mistake(error, CONF, config_name)) from error
    if failures:
        raise failures[-1]


def _read_yaml_in_any_encoding() -> None:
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
        return argument  # it is meant as a list, a dict or a string, so Hydra's own error fits
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
