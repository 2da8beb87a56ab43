"""Which of a task's settings may differ between machines."""

import os
import re
from typing import Any

_MACHINE_KEY = re.compile(r"(.*\.)?(encoding|device|(num_|loader_)?workers)")
_PATH_KEY = re.compile(r"(.*[._])?(paths?|dirs?|directory|root|files?|filename|folder)")
_ANCHORED_PATH = re.compile(r"([A-Za-z]:[\\/]|/|\\\\|(~|\.\.?)[\\/])\w.*")


def is_local(key: str, value: Any) -> bool:
    """Where the data lies differs between machines. What it holds is compared by its fingerprint."""
    if _MACHINE_KEY.fullmatch(key):
        return True
    if isinstance(value, list):
        return any(is_local(key, item) for item in value)
    if _PATH_KEY.fullmatch(key):
        return value is None or isinstance(value, str)
    return isinstance(value, str) and is_path(value)


def is_path(text: str) -> bool:
    return bool(_ANCHORED_PATH.fullmatch(text) or (re.search(r"\w[\\/.]\w", text) and os.path.exists(text)))
