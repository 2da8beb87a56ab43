"""An optimizer for some of the parameters and AdamW for the others, as one optimizer with one state."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from train.optimizers.groups import Group, as_groups


class WithAdamW(torch.optim.Optimizer):
    label: str  # of the other optimizer, in the names of the groups
    switch: str  # the option of a group that says whether the other optimizer takes it

    def __init__(self, parameters: Iterable[Any], suited: Collection[Tensor], defaults: dict[str, Any]) -> None:
        """`suited` are the parameters that the other optimizer takes, unless their group says otherwise."""
        groups, split = as_groups(parameters), []
        for number, group in enumerate(groups):
            if not isinstance(given := group.get(self.switch, False), bool):
                raise ValueError(f"{self.switch}={given} must be true or false.")
            prefix = f"{group.get('name', number)}/" if len(groups) > 1 else ""
            for is_taken, label in ((True, self.label), (False, "adamw")):
                if part := [each for each in group["params"] if group.get(self.switch, each in suited) == is_taken]:
                    split.append(group | {"params": part, self.switch: is_taken, "name": prefix + label})
        super().__init__(split, {**defaults, self.switch: False})
        for group in self.param_groups:
            self._adamw(group)  # which refuses bad values

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """torch's optimizers are made anew for each step, as loading a state replaces the groups and the state."""
        for group in self.param_groups:
            if group[self.switch]:
                self._step_other(group)
            else:
                self._adamw(group).step()

    def _step_other(self, group: Group) -> None:
        raise NotImplementedError

    def _adamw(self, group: Group) -> torch.optim.Optimizer:
        for parameter in group["params"]:
            if "exp_avg" not in self.state.get(parameter, {}):  # a run that this one continues gave it to the other
                self.state.pop(parameter, None)
        adamw = torch.optim.AdamW(group["params"], group["lr"], group["betas"], group["eps"], group["weight_decay"])
        adamw.state = self.state
        return adamw
