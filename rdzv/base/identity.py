"""What makes two workers, or a worker and a checkpoint, part of the same run."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

MOST_DIFFERENCES_SHOWN = 12


class Identity(BaseModel, frozen=True):
    fixed: dict[str, str] = {}  # shapes the result, so it never changes
    adjustable: dict[str, str] = {}  # the same on all workers, but a resume may change it
    code: dict[str, str] = {}  # a hash for each module; a resume may change it, with a warning

    def differences(self, theirs: "Identity") -> list[str]:
        """Why this worker cannot work beside one that has `theirs`."""
        return [
            *compare(self.fixed, theirs.fixed),
            *compare(self.adjustable, theirs.adjustable),
            *(f"the code of {module} differs" for module in self.changed_code(theirs)),
        ]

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
