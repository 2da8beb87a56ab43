"""Finding out whether some code has used the global random generators of torch, `random` or NumPy."""

import random
from functools import lru_cache
from types import ModuleType
from typing import Any, Self

import numpy as np
import torch

from rdzv.data.seeds import seed_host


class _Spy:
    """Stands in for a module's attribute, and counts its uses."""

    uses = 0

    def __init__(self, module: object, name: str) -> None:
        self.home, self.name, self.original = vars(module), name, getattr(module, name)

    def __call__(self, *given: Any, **named: Any) -> Any:
        _Spy.uses += 1
        return self.original(*given, **named)

    def __getattr__(self, name: str) -> Any:
        _Spy.uses += 1
        return getattr(self.original, name)


class _WatchedModule(ModuleType):
    """Gives out the real generator, since torch takes no stand-in as `generator=`, and a dataset may keep it."""

    @property
    def default_generator(self) -> torch.Generator:
        _Spy.uses += 1
        return _GENERATOR


_GENERATOR = torch.default_generator
# These show a generator's state without moving it. torch.initial_seed and fork_rng go through the first.
_SPIES = [_Spy(torch.random, "default_generator"), _Spy(random, "getstate"), _Spy(np.random, "get_state")]


class DrawWatch:
    """Seeds the generators for the code in its `with`, and leaves them in a state that is of no use afterwards."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.saw_use = False

    def __enter__(self) -> Self:
        self._untouched = _Spy.uses, _state_after(self._seed)
        seed_host(self._seed)
        for spy in _SPIES:
            spy.home[spy.name] = spy
        torch.__class__ = torch.random.__class__ = _WatchedModule
        return self

    def __exit__(self, *_: object) -> None:
        torch.__class__ = torch.random.__class__ = ModuleType
        for spy in _SPIES:
            spy.home[spy.name] = spy.original
        self.saw_use = (_Spy.uses, _state()) != self._untouched


@lru_cache(maxsize=1)
def _state_after(seed: int) -> object:
    seed_host(seed)
    return _state()


def _state() -> object:
    """`random` and NumPy are slow to copy their state, so their next numbers stand for it."""
    return torch.default_generator.get_state().numpy().tobytes(), random.random(), np.random.random()
