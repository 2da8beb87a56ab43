"""The names that users' scripts, settings and commands rely on, as JSON."""

import argparse
import inspect
import re
import sys
import tomllib
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import typer.main
import yaml

import rdzv
from rdzv.cli import app
from train.task import Hooks, Task

PROJECT = Path(rdzv.__file__).parents[1]
MADE_BY_RDZV = ("Health", "Step", "Stateful")  # users never call these


def signatures():
    """For each public function, class, method and property, its arguments."""
    found = {}
    for name in rdzv.__all__:
        value = getattr(rdzv, name)
        found[name] = [] if name in MADE_BY_RDZV else _arguments(value)
        if inspect.isclass(value):
            found |= _members(value)
    return found


def task_hooks():
    return _members(Task) | _members(Hooks)


def config_defaults():
    """Under a file's name and a dotted key. The `_target_` names are among them."""
    found = {}
    for path in sorted((PROJECT / "conf").rglob("*.yaml")):
        content = yaml.safe_load(path.read_text(encoding="utf-8"))
        content.pop("defaults", None)
        found |= dict(_leaves(content, f"{path.relative_to(PROJECT).as_posix()}: "))
    return found


def command_flags():
    """Options by their spellings, and other arguments by their positions."""
    found = []
    for name, command in typer.main.get_command(app).commands.items():
        spellings = [each.opts + each.secondary_opts for each in command.params]
        found += _flags(f"rdzv {name}", spellings)
    for script in ("generate", "predict"):
        found += _flags(f"train/{script}.py", [each.option_strings or [each.dest] for each in _parser(script)._actions])
    return found


def entry_points():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return {"console_scripts": project["scripts"], **project["entry-points"]}


def variables_in(*patterns):
    texts = [path.read_text(encoding="utf-8") for pattern in patterns for path in PROJECT.glob(pattern)]
    return set(re.findall(r"RDZV_[A-Z_]+", " ".join(texts)))


def _members(kind):
    own = [each for each in kind.__mro__ if each.__module__.startswith(("rdzv", "train"))]
    names = {name for each in own for name in [*vars(each), *vars(each).get("__annotations__", {})]}
    public = [name for name in sorted(names) if not name.startswith("_") or name in ("__call__", "__enter__")]
    public = [name for name in public if not name.startswith("model_")]  # pydantic's
    return {f"{kind.__name__}.{name}": _arguments(getattr(kind, name, None)) for name in public}


def _arguments(value):
    """Each as its name, how it may be passed, and its default."""
    with suppress(TypeError, ValueError):  # not callable, or built in
        parameters = inspect.signature(value).parameters.values()
        return [[each.name, each.kind.name, _default(each)] for each in parameters if not each.name.startswith("_")]
    return []


def _default(parameter):
    if parameter.default is parameter.empty:
        return "required"
    return repr(parameter.default) if isinstance(parameter.default, str | float | int | None) else "optional"


def _leaves(tree, prefix):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _flags(command, spellings):
    options = [each for names in spellings for each in names if each.startswith("-")]
    positions = range(1, 1 + sum(not names[0].startswith("-") for names in spellings))
    return [command, *(f"{command} {each}" for each in options), *(f"{command} argument {n}" for n in positions)]


def _parser(script):
    parse_args = mock.create_autospec(argparse.ArgumentParser.parse_args, side_effect=SystemExit)
    stop = mock.patch.multiple(argparse.ArgumentParser, parse_args=parse_args, parse_intermixed_args=parse_args)
    with stop, mock.patch.object(sys, "argv", [script]), suppress(SystemExit):
        import_module(f"train.{script}").main()
    return parse_args.call_args.args[0]
