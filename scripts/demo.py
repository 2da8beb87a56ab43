"""A coordinator and two nodes, all on this machine, train on Fashion-MNIST. Arguments are Hydra overrides."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from rdzv.base.addresses import ETCD_PORT, HUB_PORT_OFFSET
from rdzv.server.ports import holder_of
from rdzv.tools.doctor import machine

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = Path(sys.executable).parent
FOLDER = Path("outputs", "demo")
NODES = 2


class Program:
    """Shows each line of a program's output under its name."""

    def __init__(self, name: str, command: list[str], stack: ExitStack) -> None:
        self.name = name
        self.output = ""
        self.spoke_or_ended = threading.Condition()
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // NODES))}
        print(f"{name:>11} $ {shlex.join(command)}", flush=True)
        self.process = subprocess.Popen(
            [PROGRAMS / command[0], *command[1:]],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=threads | dict(os.environ),
            start_new_session=True,  # Ctrl-C reaches only us, and we stop the nodes before the coordinator
        )
        self._reader = threading.Thread(target=self._relay)
        self._reader.start()
        stack.callback(self.stop)

    def wait_for(self, text: str) -> bool:
        with self.spoke_or_ended:
            while text not in self.output and self.process.poll() is None:
                self.spoke_or_ended.wait(0.2)
        return text in self.output

    def wait(self) -> int:
        self._reader.join()
        return self.process.wait()

    def stop(self) -> None:
        self.process.terminate()
        self.wait()

    def _relay(self) -> None:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            print(f"{self.name:>11} | {line}", end="", flush=True)
            with self.spoke_or_ended:
                self.output += line
                self.spoke_or_ended.notify_all()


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
        if not Program("coordinator", serve, stack).wait_for("torchrun"):
            return 1
        torchrun = ["torchrun", "--rdzv_backend=etcd", f"--rdzv_endpoint=127.0.0.1:{port}", f"--nnodes={NODES}"]
        script = os.path.relpath(ROOT / "train" / "main.py")
        nodes = [
            Program(
                f"node {n}",
                [*torchrun, f"--node_rank={n}", script, f"output_dir={FOLDER.as_posix()}/node{n}", *sys.argv[1:]],
                stack,
            )
            for n in range(NODES)
        ]
        while None in (codes := [node.process.poll() for node in nodes]) and not any(codes):
            time.sleep(0.2)
    if any(codes):
        print("\nThe demo failed; the cause is above.")
        return 1
    print("\n" + "".join(re.findall(r"^Result: .*\n", nodes[0].output, re.MULTILINE)), end="")
    print(f"To see the curves: {os.path.relpath(PROGRAMS / 'tensorboard')} --logdir {FOLDER / 'runs'}")
    print(f"To train from scratch again, first remove {FOLDER}.")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
