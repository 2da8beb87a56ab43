"""What a PC was launched with. It stays on the PC's disk until the node ends well, so a reboot can start it again."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from rdzv.base.errors import RdzvError
from rdzv.base.start_state import STATE_VARIABLE
from rdzv.installation import find_gpus
from rdzv.tools.ssh.remote import JOB, LOCK, LOG, STATE

RENDEZVOUS_SECONDS = 30 * 86400  # for a Mac that is away: nobody is at the PC to start its node again


class Job(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    endpoint: str
    name: str | None
    nnodes: str
    script: str
    arguments: list[str]
    workers: int | None = None

    def command(self) -> list[str]:
        flags = {
            "rdzv_backend": "etcd",
            "rdzv_endpoint": self.endpoint,
            "rdzv_id": self.name,
            "rdzv_conf": f"timeout={RENDEZVOUS_SECONDS}",
            "nnodes": self.nnodes,
            "nproc_per_node": self.workers or _count_usable_gpus() or 1,
            "max-restarts": 3,
        }
        # torchrun takes its script's arguments for templates.
        script = [each.replace("$", "$$") for each in (self.script, *self.arguments)]
        options = [f"--{name}={value}" for name, value in flags.items() if value]
        return [sys.executable, "-m", "torch.distributed.run", *options, "--", *script]


def _count_usable_gpus() -> int:
    """A build of torch may not run on all of them. Another process asks it, as this one would keep torch in memory."""
    if (count := len(find_gpus())) < 2:
        return count
    command = [sys.executable, "-c", "from rdzv.base.devices import usable_gpus; print(len(usable_gpus()))"]
    asked = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    return 0 if asked.returncode else int(asked.stdout.split()[-1])  # the one worker will say what is wrong


def rejoin(project: Path) -> int:
    """Run the node until it ends, and give its exit code."""
    try:
        job = Job.model_validate_json((project / JOB).read_bytes())
    except FileNotFoundError:
        print(f"Nothing to do: no launched run is unfinished in {project.resolve()}.")
        return 0
    except (OSError, ValidationError) as error:
        raise RdzvError(f"Cannot read {project / JOB}. Run `rdzv launch` on the Mac again.") from error
    try:
        with FileLock(project / LOCK, timeout=0), (project / LOG).open("ab") as log:
            path = os.pathsep.join(filter(None, [str(project.resolve()), os.environ.get("PYTHONPATH")]))
            env = os.environ | {"PYTHONUTF8": "1", "PYTHONPATH": path, STATE_VARIABLE: str(project.resolve() / STATE)}
            code = subprocess.call(
                job.command(), cwd=project, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            if code == 0:
                (project / JOB).unlink()
            return code
    except Timeout:
        raise RdzvError(f"A node is running in {project.resolve()} already.") from None
