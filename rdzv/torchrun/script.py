"""Recognising the script that torchrun was given."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from rdzv.base.identity import hash_source


@dataclass(frozen=True)
class Script:
    name: str = ""  # the same for `train/main.py`, `train\main.py` and `-m train.main`
    content: str = ""  # a hash, or nothing if it cannot be read
    path: Path | None = None

    @staticmethod
    def of(arguments: Sequence[str]) -> "Script":
        given = next((argument for argument in arguments if not argument.startswith("-")), "")
        name = Path(given).name.removesuffix(".py").rpartition(".")[2]
        with suppress(OSError, ImportError, ValueError):
            module = find_spec(given) if "-m" in arguments[:2] else None
            path = Path(module.origin if module and module.origin else given)
            return Script(name, hash_source(path), path)
        return Script(name)
