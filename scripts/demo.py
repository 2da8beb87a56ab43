"""A coordinator and two nodes, all on this machine, train on Fashion-MNIST. Arguments are Hydra overrides."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from rdzv.base.addresses import ETCD_PORT, HUB_PORT_OFFSET
from rdzv.client.hub import Hub
from rdzv.client.pairing.discovery import discover, given_access
from rdzv.server.background import start_until_ready
from rdzv.server.ports import holder_of
from rdzv.tools.doctor import machine

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = Path(sys.executable).parent
FOLDER = Path("outputs", "demo")
NODES = 2


class Program:
    """Shows each line of a program's output under its name."""

    def __init__(self, name: str, command: list[str], stack: ExitStack, env: Mapping[str, str] = os.environ) -> None:
        self.name = name
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // NODES))}
        print(f"{name:>11} $ {shlex.join(command)}", flush=True)
        self.process = subprocess.Popen(
            [PROGRAMS / command[0], *command[1:]],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env={**threads, **env},
            start_new_session=True,  # Ctrl-C reaches only us, and we stop the nodes before the coordinator
        )
        self._reader = threading.Thread(target=self._show_output)
        self._reader.start()
        stack.callback(self.stop)

    def stop(self) -> None:
        self.process.terminate()
        self._reader.join()
        self.process.wait()

    def _show_output(self) -> None:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            print(f"{self.name:>11} | {line}", end="", flush=True)


def train(port: int, stack: ExitStack) -> bool:
    """Whether every node ended well."""
    torchrun = ["torchrun", "--rdzv_backend=etcd", f"--rdzv_endpoint=127.0.0.1:{port}", f"--nnodes={NODES}"]
    script = os.path.relpath(ROOT / "train" / "main.py")
    nodes = []
    for rank in range(NODES):
        arguments = [f"output_dir={FOLDER.as_posix()}/node{rank}", *sys.argv[1:]]
        nodes.append(Program(f"node {rank}", [*torchrun, f"--node_rank={rank}", script, *arguments], stack))
    while None in (codes := [node.process.poll() for node in nodes]) and not any(codes):
        time.sleep(0.2)
    return not any(codes)


def main() -> int:
    if not find_spec("torch"):
        lack = machine.torch()
        sys.exit(f"The demo needs torch: {lack.detail}\n{lack.fix}".strip())
    for name in ("SIGTERM", "SIGHUP"):
        signal.signal(getattr(signal, name, signal.SIGTERM), signal.default_int_handler)
    ports = range(ETCD_PORT, 65000, 100)
    port = next(port for port in ports if not holder_of(port) and not holder_of(port + HUB_PORT_OFFSET))
    with ExitStack() as stack:
        serve = ["rdzv", "serve", f"--dir={FOLDER}", f"--port={port}"]
        coordinator = start_until_ready(lambda env: Program("coordinator", serve, stack, env).process)
        if coordinator.poll() is not None:
            return 1
        access = discover(given_access(f"127.0.0.1:{port}"))
        hub = Hub(access, access.endpoints[0])
        earlier = hub.runs()
        succeeded = train(port, stack)
        trained = [run for run in hub.runs() if run not in earlier] if succeeded else []
    if not succeeded:
        print("\nThe demo failed; the cause is above.")
        return 1
    print()
    for run in trained:
        print("Result:", "  ".join(f"val/{name} {value:.4f}" for name, value in (run.validation or {}).items()))
    print(f"To see the curves: {os.path.relpath(PROGRAMS / 'tensorboard')} --logdir {FOLDER / 'runs'}")
    print(f"To train from scratch again, first remove {FOLDER}.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
