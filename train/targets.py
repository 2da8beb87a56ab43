"""Building the object that a `_target_` names."""

import inspect
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException

import rdzv
from train.config import Target


def find(group: str, target: Target) -> Any:
    """The class or function itself."""
    if not isinstance(name := target.get("_target_"), str):
        raise rdzv.RdzvError(f"The {group}'s YAML needs a line `_target_: your_module.YourClass`.")
    try:
        return hydra.utils.get_object(name)
    except ImportError as error:
        cause = error.__cause__
        not_found = isinstance(cause, ModuleNotFoundError) and f"{name}.".startswith(f"{cause.name}.")
        if cause and not not_found and not (isinstance(cause, AttributeError) and cause.name in name.split(".")):
            raise cause from None
        raise rdzv.RdzvError(
            f"{group}._target_={name} cannot be found: {cause}. "
            "Its module must be in the working folder or on PYTHONPATH."
        ) from error
    except ValueError as error:
        raise rdzv.RdzvError(f"{group}._target_={name} is not a name like your_module.YourClass.") from error


def build(group: str, target: Target, /, *arguments: Any, **objects: Any) -> Any:
    """A wrong name or argument is a mistake in the settings. Any other exception is the code's own."""
    factory, name = find(group, target), target["_target_"]
    keywords = {key: value for key, value in target.items() if not (key.startswith("_") and key.endswith("_"))}
    try:
        inspect.signature(factory).bind(*arguments, **keywords, **objects)
    except TypeError as error:
        raise rdzv.RdzvError(f"The {group}'s settings do not fit {name}: {error}.") from error
    try:
        # Partial, so that the call itself is ours, and Hydra does not wrap its exceptions.
        return hydra.utils.instantiate({"_convert_": "all", **target}, _partial_=True)(*arguments, **objects)
    except InstantiationException as error:
        raise rdzv.RdzvError(f"The {group}'s settings: {error}") from error


def require(condition: bool, key: str, value: object, rule: str) -> None:
    if not condition:
        raise rdzv.RdzvError(f"{key}={value}: {rule}.")


def require_count(key: str, value: object, least: int = 1) -> None:
    require(type(value) is int and value >= least, key, value, f"it must be a whole number, {least} or more")


def require_fraction(key: str, value: object) -> None:
    require(isinstance(value, int | float) and 0 <= value <= 1, key, value, "it must be between 0 and 1")
