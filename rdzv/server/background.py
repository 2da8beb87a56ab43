"""`rdzv serve` as a child of this process, for a notebook or the demo."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from rdzv.base.errors import RdzvError
from rdzv.base.failures import ERROR_PREFIX
from rdzv.base.orphans import OrphanGuard
from rdzv.base.paths import SERVE_TOKEN
from rdzv.base.start_state import STATE_VARIABLE
from rdzv.base.text import read_text
from rdzv.client.pairing.code import read_code

POLL_SECONDS = 0.05

Process = TypeVar("Process", bound=subprocess.Popen[Any])


def start_until_ready(start: Callable[[dict[str, str]], Process]) -> Process:
    """`start` starts `rdzv serve` with the environment that it is given. Returns once that is ready, or has ended."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        state = Path(folder, "state")
        process = start(os.environ | {STATE_VARIABLE: str(state)})
        while process.poll() is None and not state.exists():
            time.sleep(POLL_SECONDS)
    return process


def serve_in_background(directory: Path, port: int, tensorboard: bool) -> subprocess.Popen[bytes]:
    """Returns once it is ready, and prints what it has said until then."""
    flags = [f"--dir={directory}", f"--port={port}", "--tensorboard" if tensorboard else "--no-tensorboard"]
    with tempfile.TemporaryFile("a+b") as log:

        def start(env: dict[str, str]) -> subprocess.Popen[bytes]:
            command = [sys.executable, "-X", "utf8", "-m", "rdzv", "serve", *flags]
            # In a session of its own, since a notebook's interrupt goes to the kernel's whole group.
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, start_new_session=True
            )
            OrphanGuard().watch(process.pid)
            return process

        process = start_until_ready(start)
        log.seek(0)
        output = _without_pairing_code(log.read().decode(errors="replace"), directory / SERVE_TOKEN)
    if process.poll() is not None:
        raise RdzvError(output.strip().removeprefix(ERROR_PREFIX))
    print(output)
    return process


def _without_pairing_code(output: str, token: Path) -> str:
    """A notebook keeps what it prints, and may be passed on."""
    with suppress(OSError):
        if code := read_code(read_text(token)):
            return output.replace(code, f"see {token}")
    return output
