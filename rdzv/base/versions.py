"""What this machine runs, for comparing it with the others."""

import platform
from functools import cache
from importlib import metadata
from pathlib import Path

from rdzv.base.identity import digest, hash_source


@cache
def versions() -> dict[str, str]:
    """A template's code gets edited, so rdzv's version comes with a hash."""
    code = digest(sorted(map(hash_source, Path(__file__).parents[1].rglob("*.py"))), 8)
    return {"Python": platform.python_version(), "torch": _installed("torch"), "rdzv": f"{_installed('rdzv')} ({code})"}


def _installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "none"
