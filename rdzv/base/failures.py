"""How a failed process ends: one message for a user's mistake, one traceback for anything else."""

import json
import os
import sys
import time
import traceback
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

from rdzv.base.console import say
from rdzv.base.errors import RdzvError

LAUNCH_VARIABLE = "RDZV_LAUNCH"  # set by our torchrun handler for its workers
ERROR_PREFIX = "Error: "


@dataclass(frozen=True)
class Failure:
    text: str
    restart_may_help: bool

    @staticmethod
    def from_error_file(content: Mapping[str, Any]) -> "Failure | None":
        return Failure(**content["rdzv"]) if "rdzv" in content else None

    def report(self) -> None:
        """Leave the printing to our agent if there is one. It shows an error once, however many workers hit it."""
        error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
        if error_file and LAUNCH_VARIABLE in os.environ:
            for_torchrun = {"message": self.text, "extraInfo": {"timestamp": int(time.time())}}
            try:
                Path(error_file).write_text(json.dumps({"message": for_torchrun, "rdzv": asdict(self)}))
            except OSError:
                say(self.text)
        else:
            say(self.text)


def explain_errors() -> None:
    """From now on, an uncaught `RdzvError` prints only its message, and torchrun does not restart for it."""
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = explain


def explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if isinstance(error, RdzvError):
        Failure(f"{ERROR_PREFIX}{error}", restart_may_help=False).report()
    elif not isinstance(error, KeyboardInterrupt):
        text = "".join(traceback.format_exception(kind, error, trace)).rstrip()
        if "COW.cpp" in str(error):  # torch 2.13 cannot grow a tensor in place while its backup shares its memory
            text += "\nTo make a large buffer larger, assign it a new tensor in place of calling resize_."
        Failure(text, restart_may_help=True).report()
