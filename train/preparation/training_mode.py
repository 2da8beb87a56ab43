"""`model.train()` before each step, left out where it would change nothing. It takes microseconds for each module."""

from torch import nn


class TrainingMode:
    def __init__(self) -> None:
        self._modules: list[nn.Module] = []  # none if one has a `train` of its own, which may do anything

    def ensure(self, model: nn.Module) -> None:
        if self._modules and self._modules[0] is model and all(each.training for each in self._modules):
            return
        model.train()
        modules = list(model.modules())
        is_plain = all(type(each).train is nn.Module.train and "train" not in vars(each) for each in modules)
        self._modules = modules if is_plain else []
