"""The Mac's part of `rdzv launch`: pack the project, and hand it to every host at once."""

import base64
import inspect
import io
import json
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO

from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.base.paths import is_portable, walk
from rdzv.base.threads import in_background
from rdzv.base.timeouts import timeouts
from rdzv.tools.ssh import remote
from rdzv.tools.ssh.hosts import Host
from rdzv.tools.ssh.job import Job

LARGEST_FILE_BYTES = 5_000_000
LARGEST_PROJECT_BYTES = 100_000_000
NOT_CODE = ("outputs", "__pycache__", "venv", "dist", "node_modules")
PYTHONS = ("python3", "py", "python")  # these read the same in sh, cmd and PowerShell
SSH_FAILED = 255
# No prompt, as all hosts share one terminal. IPv4, as the coordinator listens on nothing else.
SSH = ("ssh", "-4", "-T", "-oBatchMode=yes", "-oConnectTimeout=10", "-oServerAliveInterval=10")


def deploy(
    hosts: Sequence[Host], project: Path, job: Job, code: str, ssh_config: str | Path | None
) -> dict[str, str | None]:
    if not shutil.which("ssh"):
        raise RdzvError("`rdzv launch` needs OpenSSH's ssh on the PATH.")
    packed, ssh = _pack(project, job.script), [*SSH, *(["-F", str(ssh_config)] if ssh_config else [])]

    def start(host: Host, name: str) -> str | None:
        own = job.model_copy(update={"workers": host.workers}).model_dump()
        request = {
            "folder": host.folder,
            "project": packed,
            "job": own,
            "code": code,
            "lock_seconds": timeouts.launch_lock,
            "start_seconds": timeouts.launch_start,
        }
        with tempfile.TemporaryFile() as program:
            program.write(f"{inspect.getsource(remote)}\nmain({request!a})\n".encode())
            problem = _run([*ssh, *([f"-p{host.port}"] if host.port else []), host.destination], name, program)
        if problem:
            _say(name, f"NOT started: {problem}")
        return problem

    named = {host.destination + (f":{host.port}" if host.port else ""): host for host in hosts}
    running = {name: in_background(partial(start, host, name), "rdzv-ssh") for name, host in named.items()}
    return {name: future.result() for name, future in running.items()}


def _pack(project: Path, script: str) -> str:
    files = walk(project, leaving_out=NOT_CODE)
    if missing := [name for name in (*remote.INSTALL_INPUTS, script) if name not in files]:
        raise RdzvError(f"{project.resolve()} has no {missing[0]}. Launch from the project's folder.")
    left_out = [
        name for name, path in files.items() if path.stat().st_size > LARGEST_FILE_BYTES or not is_portable(name)
    ]
    if left_out:
        say(f"Not copied, for its size or its name: {', '.join(left_out[:5])}. `rdzv share` takes data to the PCs.")
    files = {name: path for name, path in files.items() if name not in left_out}
    if (size := sum(path.stat().st_size for path in files.values())) > LARGEST_PROJECT_BYTES:
        raise RdzvError(f"The project holds {size / 1e6:,.0f} MB. Move its data out, and offer it with `rdzv share`.")
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
        for name, path in files.items():
            packed.write(path, name)
    return base64.b64encode(buffer.getvalue()).decode()


def _run(ssh: list[str], name: str, program: IO[bytes]) -> str | None:
    """Runs `program` with the first Python that the host has. Gives the problem, or None once the node has started."""
    for python in PYTHONS:
        program.seek(0)
        other_output, has_python = [], False
        with subprocess.Popen(
            [*ssh, f"{python} -"], stdin=program, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            for line in (each.decode(errors="replace").strip() for each in process.stdout or ()):
                if not line.startswith(remote.MARK):
                    other_output.append(line)
                    continue
                has_python, (kind, text) = True, json.loads(line.removeprefix(remote.MARK))
                if kind != "progress":
                    process.kill()  # ssh would stay for as long as anything on the PC holds its output open
                if kind == "problem":
                    return str(text)
                if text:
                    _say(name, text)
                if kind == "started":
                    return None
        tail = "\n".join(other_output[-8:])
        if process.returncode == SSH_FAILED:
            if "timed out" in tail:
                tail += "\nWindows drops SSH on a network that is marked as public; see docs/windows.md."
            return f"{tail}\nIs it on? `ssh {ssh[-1]}` must work from here without a question; see docs/control.md."
        if has_python:
            return tail or "the connection broke"
    return f"it has no Python that starts as {', '.join(PYTHONS)}. docs/windows.md says how to get one.\n{tail}"


def _say(name: str, text: str) -> None:
    say(f"{name}: " + text.replace("\n", "\n    "))
