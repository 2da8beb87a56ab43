"""How long a fault holds up a survivor: the longest gap between two of its steps, on three nodes."""

import importlib.util
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from tests.harness.lab import BIN, Lab
from tests.workload.job import commits, trains

STOCK_TUNING = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
TORCHFT_RATIO = "rdzv, 1 s lease", "tuned torchft"
MORE_JOINS = 3
LIGHTHOUSE = """
import time
from torchft.coordination import LighthouseServer
server = LighthouseServer("0.0.0.0:2379", 1, join_timeout_ms=1000, heartbeat_timeout_ms=1000)
print("ready", flush=True)
time.sleep(3600)
"""


@dataclass(frozen=True)
class System:
    name: str
    serve: Callable[[Any], object]
    start: Callable[[Any], Any]
    is_ours: bool = False


def _ours(name: str, *flags: str, script: str = "with_rdzv") -> System:
    def start(pc: Any) -> Any:
        return pc.torchrun("-m", f"bench.loops.{script}", nnodes="1:3", flags=["--max-restarts=99", *flags])

    return System(name, lambda lab: lab.serve(), start, is_ours=True)


def _start_stock(pc: Any) -> Any:
    flags = ["--rdzv_backend=etcd-v2", f"--rdzv_conf={STOCK_TUNING}", "--max-restarts=99"]
    environment = {"RDZV_STOCK": 1, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    return pc.torchrun("-m", "bench.loops.with_ddp", nnodes="1:3", flags=flags, env=environment)


def _start_torchft(pc: Any) -> Any:
    command = [BIN / "torchrun", "--standalone", "--max-restarts=99", "-m", "bench.loops.with_torchft"]
    return pc.start(*command, env={"TORCHFT_LIGHTHOUSE": f"http://{pc.lab.endpoint}"})


def _systems() -> Iterator[System]:
    yield _ours("rdzv")
    yield _ours("rdzv, 1 s lease", "--rdzv_conf=lease_seconds=1")
    yield System("tuned torchrun", lambda lab: lab.serve("--open"), _start_stock)
    if importlib.util.find_spec("torchft"):
        yield System("tuned torchft", lambda lab: lab.mac.python("-c", LIGHTHOUSE).expect("ready"), _start_torchft)


def _measure(system: System, lab: Any, only_joins: bool) -> Iterator[tuple[str, float]]:
    # An address as a host name resolves without DNS, which stock torchrun and torchft need.
    survivor, second, victim = (lab.machine(f"10.77.0.{number}") for number in (2, 3, 4))

    def pause(fault: Callable[[], object], workers: int, steps: int = 20) -> float:
        began = time.time()
        fault()
        trains(survivor, workers, steps)
        if only_joins:  # leave out the newcomer's imports, which here take the survivors' cores
            began = next(each.time for each in commits(survivor) if each.time > began and each.workers == 3) - 1
        return float(max(b.time - a.time for a, b in pairwise(commits(survivor)) if b.time > began))

    def join() -> None:
        nodes.append(system.start(victim))
        trains(victim, 3)

    def kill_worker() -> None:
        nodes[-1].workers()[0].kill()
        trains(victim, 3, steps=5)

    system.serve(lab)
    nodes = [system.start(survivor), system.start(second)]
    trains(survivor, 2, steps=20)
    yield "join", pause(join, 3)
    if only_joins:
        for _ in range(MORE_JOINS):
            nodes[-1].kill()
            trains(survivor, 2, steps=100)
            yield "join", pause(join, 3)
        return
    yield "none", pause(bool, 3, steps=300)
    yield "worker killed", pause(kill_worker, 3)
    yield "node killed", pause(nodes[-1].kill, 2)
    join()
    if system.is_ours:
        yield "etcd killed", pause(lab.coordinator.children("etcd")[0].kill, 3, steps=200)
        yield "Ctrl-C", pause(nodes[-1].ctrl_c, 2)
        join()
    trains(survivor, 3, steps=20)
    yield "cable pulled", pause(victim.port.pull_cable, 2)


def run(repeats: int, only_joins: bool = False) -> None:
    """A join's pause is near the machine's noise. `only_joins` times more joins, to compare them with torchft's."""
    systems = [each for each in _systems() if not only_joins or each.name in TORCHFT_RATIO]
    ratios = [TORCHFT_RATIO] if only_joins else [("rdzv", "tuned torchrun"), TORCHFT_RATIO]
    _compare(systems, ratios, repeats, only_joins)


def run_with_trainer(repeats: int) -> None:
    _compare([_ours("elastic", script="with_trainer"), _ours("Replica")], [("elastic", "Replica")], repeats)


def _compare(systems: list[System], ratios: list[tuple[str, str]], repeats: int, only_joins: bool = False) -> None:
    pauses: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for system in systems * repeats:
        with tempfile.TemporaryDirectory() as folder:
            lab = Lab(Path(folder), on_lan=True)
            try:
                for fault, seconds in _measure(system, lab, only_joins):
                    print(f"{system.name}, {fault}: {seconds:.3f} s", file=sys.stderr)
                    pauses[fault][system.name].append(seconds)
            finally:
                lab.close()

    print("| Pause, s |", " | ".join([each.name for each in systems] + [f"{a} ÷ {b}" for a, b in ratios]), "|")
    print("|---" * (len(systems) + len(ratios) + 1) + "|")
    for fault, measured in pauses.items():
        medians = {name: statistics.median(values) for name, values in measured.items()}
        cells = [f"{medians[each.name]:.3f}" if each.name in medians else "" for each in systems]
        cells += [f"{medians[a] / medians[b]:.2f}" if b in medians else "" for a, b in ratios]
        print(f"| {fault} |", " | ".join(cells), "|")
