"""Machines, each with its own folder and, on a LAN, its own address, host name and view of the disk."""

import os
import random
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest import mock

import psutil

from rdzv.base.paths import home
from rdzv.client.pairing.discovery import discover, given_access
from rdzv.server.etcd_binary import environment, find_etcd
from rdzv.server.ports import holder_of
from tests.harness import tools
from tests.harness.lan import Lan
from tests.harness.processes import Process, marked

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
MAIN = ROOT / "train" / "main.py"
TREES = ROOT / "train" / "trees.py"
WORKLOAD = ROOT / "tests" / "workload"
STARTUP = ROOT / "tests" / "harness" / "startup"

# Hides the other machines' folders behind this one's, which may have its own hosts file, then runs the command.
_ENTER = (
    'hostname "$1" && mount --rbind "$2" "$3" && cd "$3" && shift 3 && '
    '{ [ ! -e hosts ] || mount --bind hosts /etc/hosts; } && exec "$@"'
)


@cache
def etcd_path():
    return find_etcd().path


def free_port():
    """With the hub's port beside it, and below the range that the system hands out by itself."""
    ports = (random.SystemRandom().randrange(12000, 30000) for _ in range(100))
    return next(port for port in ports if not holder_of(port) and not holder_of(port + 10))


class Lab:
    def __init__(self, folder, on_lan=False):
        etcd_path()  # fetched before a test can change RDZV_HOME
        self.folder = folder
        self.lan = Lan() if on_lan else None
        self.processes = []
        self.port = 2379 if on_lan else free_port()
        self.home = folder / "home"  # which all machines share, so that the Mac's pairing serves them all
        self.home.mkdir()
        (home() / "cache").mkdir(parents=True, exist_ok=True)
        if sys.platform != "win32":  # where only an administrator may make a link
            (self.home / "cache").symlink_to(home() / "cache")
        self._machines = {}
        self.mac = self.machine("mac")
        self.endpoint = f"{self.mac.address}:{self.port}"

    def machine(self, name, **options):
        if name not in self._machines:
            self._machines[name] = Machine(self, name, **options)
        return self._machines[name]

    def serve(self, *flags, tensorboard=False, **options):
        flags = [f"--port={self.port}", *flags, *([] if tensorboard else ["--no-tensorboard"])]
        self.coordinator = self.mac.start(BIN / "rdzv", "serve", *flags, **options)
        self.coordinator.expect("torchrun --rdzv_backend")
        return self.coordinator

    @property
    def token(self):
        return (self.mac.folder / "outputs/token").read_text().strip()

    def access(self):
        """For a client in this process."""
        with mock.patch.dict(os.environ, RDZV_HOME=str(self.home)):
            return discover(given_access(self.endpoint))

    def etcd_by_hand(self, *flags):
        url = f"http://0.0.0.0:{self.port}"
        # Beside other tests on one host, etcd's default peer port may be taken.
        peers = [] if self.lan else ["--listen-peer-urls", f"http://127.0.0.1:{free_port()}"]
        return self.mac.start(etcd_path(), "--listen-client-urls", url, "--advertise-client-urls", url, *peers, *flags)

    def survivors(self):
        """Whatever this lab started, however indirectly, that still runs."""
        return marked(lambda mark: Path(mark).parent == self.folder)

    def close(self):
        for process in self.processes:
            process.kill()
        for survivor in self.survivors():
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                survivor.kill()
        if self.lan:
            self.lan.close()


class Machine:
    launcher = BIN / "torchrun"
    process = Process

    def __init__(self, lab, name, behind_nat=False):
        self.lab = lab
        self.name = name
        self.folder = lab.folder / "machines" / name
        self.folder.mkdir(parents=True)
        self.folder_from_inside = self.folder.parent
        self.port = lab.lan.plug_in(behind_nat) if lab.lan else None
        self.address = self.port.address if self.port else "127.0.0.1"
        self.tunnel = None

    def dig_tunnel(self):
        """From now on it reaches the coordinator through two forwarded ports, and nothing else."""
        socat = tools.from_debian("socat", "socat")
        for here, there in ((4000, self.lab.port), (4010, self.lab.port + 10)):
            ends = f"TCP-LISTEN:{here},bind=127.0.0.1,fork,nodelay", f"TCP:{self.lab.mac.address}:{there},nodelay"
            self.start(socat, "-d", "-d", *ends).expect("listening")
        self.port.filter(f"type filter hook input priority 0; iifname lan0 ip saddr != {self.lab.mac.address} drop")
        self.tunnel = "127.0.0.1:4000"

    def rdzv(self, *arguments, env=None):
        endpoint = f"127.0.0.1:{self.lab.port}" if self is self.lab.mac else self.tunnel or self.lab.endpoint
        return self.start(self.launcher.with_stem("rdzv"), *arguments, f"--endpoint={endpoint}", env=env)

    def start(self, *command, env=None):
        variables = {
            **environment(),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "RDZV_ETCD": str(etcd_path()),
            "RDZV_HOME": self.lab.home,
            "OMP_NUM_THREADS": "1",
            **(env or {}),
        }
        if self.port:
            enter = ["sh", "-c", _ENTER, "sh", self.name, self.folder, self.folder_from_inside]
            command = ["ip", "netns", "exec", self.port.namespace, "unshare", "--uts", "--mount", *enter, *command]
        log = self.lab.folder / f"{len(self.lab.processes):03d}-{self.name}.log"
        variables = {name: str(value) for name, value in variables.items() if value is not None}
        self.lab.processes.append(self.process(command, log, cwd=self.folder, env=variables))
        return self.lab.processes[-1]

    def torchrun_line(self, *script, nnodes="1:8", flags=()):
        endpoint = self.tunnel or self.lab.endpoint
        return [
            self.launcher,
            "--rdzv_backend=etcd",
            f"--rdzv_endpoint={endpoint}",
            f"--nnodes={nnodes}",
            *flags,
            *script,
        ]

    def torchrun(self, *script, env=None, **options):
        return self.start(*self.torchrun_line(*script, **options), env=env)

    def python(self, *arguments, env=None):
        return self.start(sys.executable, *arguments, env=env)

    def run_folder(self, name="*"):
        (found,) = (self.folder / "outputs" / "runs").glob(name)
        return found
