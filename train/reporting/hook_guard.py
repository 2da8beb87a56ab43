"""Calling a task's `report` or `summarize`. If one fails, the training goes on."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import rdzv


class HookGuard:
    def __init__(self, name: str) -> None:
        self._name = name
        self._has_failed = False

    def call(self, hook: Callable[[Any], Any], argument: Any) -> Mapping[str, Any]:
        """An `RdzvError` is meant to end the run, and does."""
        try:
            values = hook(argument)
        except rdzv.RdzvError:
            raise
        except Exception as error:
            details = repr(error) if self._has_failed else traceback.format_exc().rstrip()
            self._has_failed = True
            rdzv.say(f"Warning: the task's {self._name} failed, so its values are left out.\n{details}")
            return {}
        if isinstance(values, Mapping):
            return values
        if values is not None:
            rdzv.say(
                f"Warning: the task's {self._name} must return {{tag: value}}, but gave a {type(values).__name__}."
            )
        return {}
