"""The PC's part of `rdzv launch`. This file's text arrives on Python's standard input, with a call of `main` added.

So nothing passes through a shell. It needs Python 3.9, and only its own library.
"""

from __future__ import annotations

import base64
import hashlib
import io
import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from typing import Any

JOB, LOCK, LOG, COPIED = (f"outputs/{name}" for name in ("launch.json", "launch.lock", "node.log", "copied.json"))
MARK = "rdzv-launch "
SHAPE_THE_INSTALL = ("pyproject.toml", "scripts/install.py", "rdzv/installation.py")
START_SECONDS = 90
SIGNS = {
    b"Training with": "trains",
    b"Waiting for more nodes": "waits for more nodes",
    b"as a spare": "waits as a spare",
}
# With some patience, as a node that has just been stopped takes a moment to exit.
IS_FREE = (
    "import filelock, sys\ntry: filelock.FileLock(sys.argv[1], timeout=5).acquire()\nexcept TimeoutError: sys.exit(3)"
)
PYTHON = Path(".venv", "Scripts", "python.exe") if sys.platform == "win32" else Path(".venv", "bin", "python")


class Problem(Exception):
    pass


def main(order: dict[str, Any]) -> None:
    tell("news", "")  # shows that this Python works
    try:
        folder = Path.home() / Path(order["folder"]).expanduser()
        (folder / "outputs").mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        if PYTHON.exists() and subprocess.run([PYTHON, "-c", IS_FREE, LOCK], capture_output=True).returncode == 3:
            raise Problem("a node is running there already, and was left alone. `rdzv stop` ends it.")
        unpack(order["project"])
        install()
        job = {**order["job"], "endpoint": seen_from_here(order["job"]["endpoint"])}
        run([PYTHON, "-m", "rdzv", "pair", f"--endpoint={job['endpoint']}"], RDZV_TOKEN=order["code"])
        tell("started", start(job))
    except (Problem, OSError) as problem:
        tell("problem", str(problem))


def tell(kind: str, text: str) -> None:
    print(MARK + json.dumps([kind, text]), flush=True)


def unpack(project: str) -> None:
    """A file that an earlier launch copied, and the project no longer has, goes."""
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(project))) as archive:
        earlier = json.loads(Path(COPIED).read_text()) if Path(COPIED).exists() else []
        for name in set(earlier) - set(archive.namelist()):
            Path(name).unlink(missing_ok=True)
        archive.extractall()
        Path(COPIED).write_text(json.dumps(archive.namelist()))


def install() -> None:
    recipe = hashlib.sha256(b"".join(Path(name).read_bytes() for name in SHAPE_THE_INSTALL)).hexdigest()
    stamp = Path(".venv", "launched")
    # On Windows, the program in .venv stays when the Python that it starts is removed.
    starts = PYTHON.exists() and subprocess.run([PYTHON, "-c", "pass"], capture_output=True).returncode == 0
    if not (starts and stamp.exists() and stamp.read_text() == recipe):
        tell("news", f"installing into {stamp.parent.absolute()}, which takes some minutes")
        run([sys.executable, "scripts/install.py", "--no-dev"])
        stamp.write_text(recipe)


def seen_from_here(endpoint: str) -> str:
    """The Mac knows itself as loopback, but SSH knows where it has come from."""
    host, _, port = endpoint.rpartition(":")
    if host in ("127.0.0.1", "localhost") and (connection := os.environ.get("SSH_CONNECTION")):
        host = connection.split()[0]
    return f"{host}:{port}"


def run(command: list[Any], **variables: str) -> None:
    env = {**os.environ, **variables, "PYTHONUTF8": "1"}
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        raise Problem(tail(done.stdout))


def start(job: dict[str, Any]) -> str:
    Path(JOB).write_text(json.dumps(job))
    with open(LOG, "wb"), open(LOG, "ab") as log:
        node = detached([PYTHON.absolute(), "-X", "utf8", "-m", "rdzv", "rejoin"], log)
    deadline = time.monotonic() + START_SECONDS
    while node.poll() is None and time.monotonic() < deadline:
        output = Path(LOG).read_bytes()
        if states := [state for sign, state in SIGNS.items() if sign in output]:
            return states[0]
        time.sleep(0.2)
    if node.poll():
        Path(JOB).unlink()
        raise Problem(tail(Path(LOG).read_bytes()))
    return "is still starting" if node.poll() is None else f"ended at once:\n{tail(Path(LOG).read_bytes(), 4)}"


def detached(command: list[Any], log: Any) -> subprocess.Popen[bytes]:
    """Windows' sshd ends every process in its job, but lets one break away."""
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_BREAKAWAY_FROM_JOB | subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True, creationflags=flags
    )


def tail(output: bytes, lines: int = 25) -> str:
    return "\n".join(output.decode(errors="replace").splitlines()[-lines:])
