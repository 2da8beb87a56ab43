"""The optimizer's parameter groups: the task's, split by the name patterns under `optimizer.parameter_groups`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

import rdzv
from train.config import Target
from train.targets import require, require_count

RULES = "parameter_groups"  # the key in the optimizer's YAML
THAW_AT = "thaw_at"

Group = dict[str, Any]


def parameter_groups(of_task: Iterable[Any], model: nn.Module, target: Target) -> list[Any]:
    given = list(of_task)
    if not (rules := target.get(RULES)):
        return given
    example = "it must hold named groups, as in {head: {params: 'head.*', lr: 0.01}}"
    is_valid = isinstance(rules, dict) and all(_has_patterns(rule) for rule in rules.values())
    require(is_valid, f"optimizer.{RULES}", rules, example)
    groups = as_groups(given)
    held = {parameter for group in groups for parameter in group["params"]}
    names = [(name, each) for name, each in model.named_parameters(remove_duplicate=False) if each in held]
    matches = {rule: _matching(rule, rules[rule]["params"], names) for rule in sorted(rules, key=str)}

    split = []
    for group in groups:
        parts: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)
        for parameter in group["params"]:
            parts[tuple(rule for rule in matches if parameter in matches[rule])].append(parameter)
        for applied in sorted(parts, key=lambda applied: list(map(str, applied))):
            split.append(group | _options({rule: rules[rule] for rule in applied}) | {"params": parts[applied]})
    return split


def as_groups(given: Iterable[Any]) -> list[Group]:
    """Whatever torch's optimizers take, as dicts with a list of tensors under `params`."""
    items = list(given)
    groups = []
    for group in items if items and isinstance(items[0], dict) else [{"params": items}]:
        listed = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        groups.append(group | {"params": [each[1] if isinstance(each, tuple) else each for each in listed]})
    return groups


def require_known_options(optimizer: torch.optim.Optimizer, target: Target) -> None:
    """torch ignores a misspelt option of a group."""
    defaults = getattr(optimizer, "defaults", optimizer.param_groups[0])
    known = {*defaults, "params", "name", THAW_AT}
    for name, rule in (target.get(RULES) or {}).items():
        for key, value in rule.items():
            where = f"optimizer.{RULES}.{name}.{key}"
            require(key in known, where, value, f"a group's options are {', '.join(sorted(known))}")
            if type(defaults.get(key)) in (int, float):
                require(isinstance(value, int | float) and value >= 0, where, value, "it must be a number, 0 or more")
            elif isinstance(default := defaults.get(key), tuple | list):
                is_alike = isinstance(value, list) and len(value) == len(default)
                require(is_alike, where, value, f"it must be a list like {list(default)}")


class Thawing:
    """Keeps a group with `thaw_at` frozen before that step. It goes by the step's number alone, so it has no state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._first_steps: dict[Tensor, int] = {}
        for group in optimizer.param_groups:
            if (step := group.get(THAW_AT)) is not None:
                require_count(THAW_AT, step)
                can_train = all(each.is_floating_point() or each.is_complex() for each in group["params"])
                require(can_train, THAW_AT, step, "its group has quantised parameters, which cannot be trained")
                self._first_steps |= dict.fromkeys(group["params"], step)
        if not self._first_steps:
            return
        self.prepare(1)
        if not any(each.requires_grad for group in optimizer.param_groups for each in group["params"]):
            raise rdzv.RdzvError(f"With {THAW_AT}, step 1 has nothing to train. Leave some layer out of those groups.")
        # The warm-up, the check of memory and sync=diloco must count with all that will ever train.
        self.prepare(self.last_step)

    @property
    def last_step(self) -> int:
        return max(self._first_steps.values(), default=0)

    def prepare(self, step: int) -> None:
        for parameter, first_step in self._first_steps.items():
            parameter.requires_grad_(step >= first_step)


def _has_patterns(rule: Any) -> bool:
    return isinstance(rule, dict) and rule.get("params") not in (None, [])


def _matching(rule: str, patterns: Any, names: list[tuple[str, nn.Parameter]]) -> set[Tensor]:
    """A module's name stands for all of its parameters."""
    found: set[Tensor] = set()
    for pattern in map(str, patterns if isinstance(patterns, list) else [patterns]):
        own = {each for name, each in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        some = ", ".join(name for name, _ in names[:: len(names) // 4 + 1])
        hint = f"none of the optimizer's parameters has such a name. Theirs are like {some}"
        require(bool(own), f"optimizer.{RULES}.{rule}.params", pattern, hint)
        found |= own
    return found


def _options(rules: Mapping[str, Group]) -> Group:
    """Of a parameter that all these rules match."""
    options: Group = {"name": "+".join(map(str, rules))} if rules else {}
    for rule in rules.values():
        for key in sorted(rule.keys() - {"params", "name"}):
            if options.setdefault(key, rule[key]) != rule[key]:
                raise rdzv.RdzvError(
                    f"optimizer.{RULES}: a parameter is in {' and '.join(map(str, rules))}, which differ in {key}. "
                    "Narrow their patterns."
                )
    return options
