"""The PC's part of `rdzv launch`. This file's text arrives on Python's standard input, with a call of `main` added.

So nothing passes through a shell. It needs Python 3.9, and only the standard library.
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

JOB = "outputs/launch.json"
LOCK = "outputs/launch.lock"
LOG = "outputs/node.log"
STATE = "outputs/node.state"  # the node writes a word of rdzv.base.start_state there
COPIED = "outputs/copied.json"
MARK = "rdzv-launch "  # sets our messages apart from whatever a login prints
INSTALL_INPUTS = ("pyproject.toml", "scripts/install.py", "rdzv/installation.py")
STATES = {"training": "trains", "waiting": "waits for more nodes", "spare": "waits as a spare"}
LOCK_IS_HELD = 3
TRY_LOCK = f"""
import filelock, sys
try:
    filelock.FileLock(sys.argv[1], timeout=float(sys.argv[2])).acquire()
except TimeoutError:
    sys.exit({LOCK_IS_HELD})
"""
PYTHON = Path(".venv", "Scripts", "python.exe") if sys.platform == "win32" else Path(".venv", "bin", "python")


class LaunchError(Exception):
    pass


def main(request: dict[str, Any]) -> None:
    tell("progress", "")  # shows that this Python works
    try:
        folder = Path.home() / Path(request["folder"]).expanduser()
        (folder / "outputs").mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        if is_node_running(request["lock_seconds"]):
            raise LaunchError("a node is running there already, and was left alone. `rdzv stop` ends it.")
        unpack(request["project"])
        install()
        job = {**request["job"], "endpoint": seen_from_here(request["job"]["endpoint"])}
        run([PYTHON, "-m", "rdzv", "pair", f"--endpoint={job['endpoint']}"], RDZV_TOKEN=request["code"])
        tell("started", start(job, request["start_seconds"]))
    except (LaunchError, OSError) as problem:
        tell("problem", str(problem))


def tell(kind: str, text: str) -> None:
    print(MARK + json.dumps([kind, text]), flush=True)


def is_node_running(seconds: float) -> bool:
    """Asked through the Python in .venv, which has filelock."""
    if not PYTHON.exists():
        return False
    return subprocess.run([PYTHON, "-c", TRY_LOCK, LOCK, str(seconds)], capture_output=True).returncode == LOCK_IS_HELD


def unpack(project: str) -> None:
    """Also removes each file that an earlier launch copied, and that the project no longer has."""
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(project))) as packed:
        earlier = json.loads(Path(COPIED).read_text()) if Path(COPIED).exists() else []
        for name in set(earlier) - set(packed.namelist()):
            Path(name).unlink(missing_ok=True)
        packed.extractall()
        Path(COPIED).write_text(json.dumps(packed.namelist()))


def install() -> None:
    recipe = hashlib.sha256(b"".join(Path(name).read_bytes() for name in INSTALL_INPUTS)).hexdigest()
    stamp = Path(".venv", "launched")
    # On Windows, the program in .venv stays when the Python that it starts is removed.
    starts = PYTHON.exists() and subprocess.run([PYTHON, "-c", "pass"], capture_output=True).returncode == 0
    if not (starts and stamp.exists() and stamp.read_text() == recipe):
        tell("progress", f"installing into {stamp.parent.absolute()}, which takes some minutes")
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
        raise LaunchError(tail(done.stdout))


def start(job: dict[str, Any], seconds: float) -> str:
    """Gives what the node does once it is up, or after so many seconds."""
    Path(STATE).unlink(missing_ok=True)
    Path(JOB).write_text(json.dumps(job))
    with open(LOG, "wb"), open(LOG, "ab") as log:
        node = detached([PYTHON.absolute(), "-X", "utf8", "-m", "rdzv", "rejoin"], log)
    deadline = time.monotonic() + seconds
    while node.poll() is None and time.monotonic() < deadline:
        if Path(STATE).exists():
            return STATES[Path(STATE).read_text()]
        time.sleep(0.2)
    if node.poll():
        Path(JOB).unlink()
        raise LaunchError(tail(Path(LOG).read_bytes()))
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
