"""What makes two workers, or a worker and a checkpoint, part of the same run."""

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rdzv.base.model_outline import ModelOutline

MOST_DIFFERENCES_SHOWN = 12
_BUILT = {"model", "data"}  # the keys of `fixed` that a script works out, as opposed to its settings

_unpacked = lru_cache(maxsize=16)(ModelOutline.unpack)  # membership compares the workers at every step


class Identity(BaseModel, frozen=True):
    fixed: dict[str, str] = {}  # shapes the result, so it never changes
    adjustable: dict[str, str] = {}  # the same on all workers, but a resume may change it
    code: dict[str, str] = {}  # a hash for each module; a resume may change it, with a warning
    outline: str = ""  # a packed `ModelOutline`; version 0.1.0 stored none

    def differences(self, theirs: "Identity") -> list[str]:
        """Why this worker cannot work beside one that has `theirs`."""
        return [
            *self._other_making(theirs, compares_constants=True, compares_frozen=True),
            *compare(self.adjustable, theirs.adjustable),
            *(f"the code of {module} differs" for module in self.changed_code(theirs)),
        ]

    def differences_from_stored(self, stored: "Identity") -> list[str]:
        """Why this worker cannot resume from a checkpoint. Changed code may mean to change a constant."""
        return self._other_making(stored, compares_constants=not self.changed_code(stored), compares_frozen=False)

    def _other_making(self, theirs: "Identity", *, compares_constants: bool, compares_frozen: bool) -> list[str]:
        found = compare(self.fixed, theirs.fixed)
        if self.outline == theirs.outline and not found:
            return []
        if not ((own := _unpacked(self.outline)) and (other := _unpacked(theirs.outline))):
            return found
        if any(self.fixed.get(key) != theirs.fixed.get(key) for key in {*self.fixed, *theirs.fixed} - _BUILT):
            return found  # other settings explain any other model
        layout = own.other_layout(other)
        found += layout or (own.other_frozen(other) if compares_frozen else [])
        found += own.other_constants(other) if compares_constants else []
        return found + own.other_hash_seed(other) if found else []

    def changed_code(self, theirs: "Identity") -> list[str]:
        # Which modules get imported may depend on the machine, so only those in common count.
        return sorted(name for name, mine in self.code.items() if theirs.code.get(name, mine) != mine)


def compare(mine: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return [
        f"{key}: {mine.get(key, 'not set')} here, {theirs.get(key, 'not set')} there"
        for key in sorted({*mine, *theirs})
        if mine.get(key) != theirs.get(key)
    ]


def listing(differences: list[str]) -> str:
    hidden = len(differences) - MOST_DIFFERENCES_SHOWN
    lines = differences[:MOST_DIFFERENCES_SHOWN]
    if hidden > 0:
        lines.append(f"and {hidden} more")
    return "".join(f"\n  {line}" for line in lines) + "\n"


def hash_source(path: Path) -> str:
    """Read as text, so that git's line endings and an editor's BOM do not count."""
    return hashlib.sha256(path.read_text(encoding="utf-8-sig", errors="replace").encode()).hexdigest()[:12]


def digest(value: Any, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]
