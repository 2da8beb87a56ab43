"""`rdzv serve` as a child of this process, for a notebook."""

import re
import subprocess
import sys
import threading
from pathlib import Path

from rdzv.base.errors import RdzvError
from rdzv.base.orphans import OrphanGuard

_LAST_LINE = "torchrun --rdzv_backend"


def serve_in_background(directory: Path, port: int, tensorboard: bool) -> subprocess.Popen[bytes]:
    """Returns once it is ready, and prints what it has said until then."""
    flags = [f"--dir={directory}", f"--port={port}", "--tensorboard" if tensorboard else "--no-tensorboard"]
    # In a session of its own, since a notebook's interrupt goes to the kernel's whole group.
    process = subprocess.Popen(
        [sys.executable, "-X", "utf8", "-m", "rdzv", "serve", *flags],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    OrphanGuard().watch(process.pid)
    assert process.stdout is not None
    said = ""
    for line in process.stdout:
        said += line.decode(errors="replace")
        if _LAST_LINE in said:
            threading.Thread(target=process.communicate, daemon=True).start()  # or its pipe would fill up
            # A notebook keeps what it prints, and may be passed on.
            print(re.sub(r"(?m)^Pairing code:.*", lambda _: f"The pairing code is in {directory / 'token'}", said))
            return process
    process.wait()
    raise RdzvError(said.strip().removeprefix("Error: "))
