"""How a process tells whoever started it that it is up, so that nobody has to read its messages.

The parent names a file in `STATE_VARIABLE`. The child writes one word there, once.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from rdzv.base.files import replacing

STATE_VARIABLE = "RDZV_STATE_FILE"

StartState = Literal["ready", "training", "waiting", "spare"]  # the first is a coordinator's, the rest a node's


def is_state_awaited() -> bool:
    return STATE_VARIABLE in os.environ


def report_state(state: StartState) -> None:
    if path := os.environ.pop(STATE_VARIABLE, None):
        with suppress(OSError), replacing(Path(path)) as scratch:
            scratch.write_text(state, encoding="ascii")
