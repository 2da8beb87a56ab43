"""Whole runs at the defaults, counted from the first step, beside the best node and the best subset of nodes."""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.wifi import MBIT, wireless
from tests.harness.lab import Lab
from tests.harness.processes import until
from tests.workload.checker import newest
from tests.workload.job import commits

RACE = ["-m", "bench.loops.race"]
RUN_SECONDS, PEER_SECONDS = 120, 12
SETTLING_STEPS = 3  # which the peers get for free
WIFI = 0


class Pc(NamedTuple):
    piece_seconds: float
    mbit: int  # or WIFI


@dataclass(frozen=True)
class Case:
    name: str
    millions: int
    pieces: int
    pcs: tuple[Pc, ...]  # in the order in which they start


SLOW_PAIR = Case("two equal, 10M, 100 Mbit/s", 10, 4, (Pc(0.1, 100),) * 2)
CASES = [
    SLOW_PAIR,
    Case("two equal, 10M, 1 Gbit/s", 10, 4, (Pc(0.1, 1000),) * 2),
    Case("speeds 1 : 2, 50M, 100 Mbit/s", 50, 3, (Pc(0.8, 100), Pc(0.4, 100))),
    Case("two equal, 50M, 1 Gbit/s", 50, 8, (Pc(0.6, 1000),) * 2),
    Case("speeds 1 : 2 : 4 : 4, 1M, 1 Gbit/s", 1, 22, tuple(Pc(each, 1000) for each in (0.2, 0.1, 0.05, 0.05))),
    Case("three equal, 3M, one at 100 Mbit/s", 3, 6, (Pc(0.1, 100), Pc(0.1, 1000), Pc(0.1, 1000))),
    Case("two equal, 1M, one on Wi-Fi", 1, 16, (Pc(0.125, 1000), Pc(0.125, WIFI))),
    Case("four equal, 10M, two on Wi-Fi", 10, 12, (Pc(0.1, WIFI), Pc(0.1, 1000), Pc(0.1, WIFI), Pc(0.1, 1000))),
]


@contextmanager
def _machines(pcs: Sequence[Pc]) -> Iterator[list[Any]]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as opened:
        lab = Lab(Path(folder), on_lan=True)
        opened.callback(lab.close)
        machines = [lab.machine(f"pc{number + 1}") for number in range(len(pcs))]
        for machine, pc in zip(machines, pcs, strict=True):
            if pc.mbit == WIFI:
                opened.enter_context(wireless(machine))
            else:
                machine.port.limit(f"{pc.mbit}mbit", both_ways=True)
        yield machines


def _start(
    case: Case, machines: list[Any], pcs: Sequence[Pc], nnodes: object, sync: str = "exact", **env: object
) -> Any:
    machines[0].lab.serve()
    return [
        machine.torchrun(
            *RACE, sync, case.millions, case.pieces, nnodes=nnodes, env={"PIECE_SECONDS": pc.piece_seconds} | env
        )
        for machine, pc in zip(machines, pcs, strict=True)
    ]


def _wait(machines: list[Any], condition: Any) -> Any:
    return until(condition, lambda: "\n".join(each.output for each in machines[0].lab.processes), seconds=900)


def _began(machines: list[Any]) -> float:
    """When the last node that came in time for step 1 was ready. Being timed counts as a part of the run."""
    first = min(each.time for each in _wait(machines, lambda: [done for pc in machines for done in commits(pc)[:1]]))
    files = [machine.folder / "started" for machine in machines]
    times = [float(text) for file in files if file.exists() and (text := file.read_text())]
    return max(each for each in times if each < first)


def _steady_speed(machines: list[Any]) -> float:
    def timed() -> float | None:
        done = commits(machines[0])[SETTLING_STEPS - 1 :]
        seconds = done[-1].time - done[0].time if done else 0
        return (len(done) - 1) / seconds if seconds > PEER_SECONDS and len(done) > 3 else None

    return float(_wait(machines, timed))


def _bare(case: Case) -> float:
    """Steps a second of a plain loop on the fastest node, which saves no checkpoints."""
    fastest = min(case.pcs)
    with _machines([fastest._replace(mbit=1000)]) as machines:
        machines[0].python(*RACE, "bare", case.millions, case.pieces, env={"PIECE_SECONDS": fastest.piece_seconds})
        return _steady_speed(machines)


def _upper_bound(case: Case, pcs: Sequence[Pc]) -> float:
    """With perfect shares, links at their full rate, and a whole micro-batch in which to hide the sum."""
    compute = case.pieces / sum(1 / pc.piece_seconds for pc in pcs)
    sending = 2 * (len(pcs) - 1) / len(pcs) * 32 * case.millions / min(pc.mbit or max(MBIT) for pc in pcs)
    return 1 / (compute + max(0, sending - max(pc.piece_seconds for pc in pcs)))


def _best_subset(case: Case, alone: float) -> tuple[float, int]:
    """Its speed and its size. Each subset that could beat the best so far is run, with all of its nodes forced in."""
    best = alone, 1
    subsets = {tuple(sorted(each)) for size in range(1, len(case.pcs)) for each in combinations(case.pcs, size + 1)}
    for pcs in sorted(subsets, key=lambda pcs: -_upper_bound(case, pcs)):
        if _upper_bound(case, pcs) > best[0]:
            with _machines(pcs) as machines:
                _start(case, machines, pcs, nnodes=len(pcs))
                best = max(best, (_steady_speed(machines), len(pcs)))
    return best


def _at_the_defaults(case: Case) -> tuple[float, list[int]]:
    """Steps a second, and the sizes of the groups that trained, in turn."""
    with _machines(case.pcs) as machines:
        nodes = _start(case, machines, case.pcs, nnodes="1:8")
        began = _began(machines)
        time.sleep(max(0, began + RUN_SECONDS - time.time()))

        def latest() -> Any:
            return max((each for machine in machines for each in commits(machine)[-1:]), default=None)

        last = _wait(machines, lambda: (each := latest()) and each.time > began + RUN_SECONDS and each)
        done = sorted(each for machine in machines for each in commits(machine))
        print(*(node.output for node in nodes), sep="\n", file=sys.stderr)
    sizes = [after.workers for before, after in pairwise(done) if before.workers != after.workers]
    return last.step / (last.time - began), [done[0].workers, *sizes]


def run(only: str) -> None:
    print("| Case | Steps a second | Nodes that trained | Best subset | ÷ best node | ÷ best subset |")
    print("|---" * 6 + "|")
    for case in CASES:
        if only in case.name:
            alone = _bare(case)
            (best, size), (speed, sizes) = _best_subset(case, alone), _at_the_defaults(case)
            trained = " then ".join(map(str, sizes))
            print(
                f"| {case.name} | {speed:.3f} | {trained} | {size} | {speed / alone:.3f} | {speed / best:.3f} |",
                flush=True,
            )


def beside_one_node(only: str) -> None:
    """What a spare costs. The peer is rdzv itself, so both sides scale their gradients and save."""
    print("| Case | Steps a second | rdzv on the fastest node | Ratio |\n|---|---|---|---|")
    for case in CASES[:3]:
        if only in case.name:
            speed, alone = (_at_the_defaults(each)[0] for each in (case, replace(case, pcs=(min(case.pcs),))))
            print(f"| {case.name} | {speed:.3f} | {alone:.3f} | {speed / alone:.3f} |", flush=True)


def stream() -> None:
    case, steps = SLOW_PAIR, 600
    alone = _bare(case)
    with _machines(case.pcs) as machines:
        nodes = _start(case, machines, case.pcs, nnodes="1:8", sync="stream", STEPS=steps)
        began = _began(machines)
        nodes[0].wait(seconds=900)
        ended = time.time() - began
        trained = max(commits(machine)[-1].time for machine in machines) - began
        print(*(node.output for node in nodes), sep="\n", file=sys.stderr)
    print("| Case | Seconds to the last step | ÷ one node | Seconds until torchrun has ended |\n|---|---|---|---|")
    print(
        f"| {case.name}, `sync=stream`, {steps} steps | {trained:.1f} | {steps / trained / alone:.2f} | {ended:.1f} |"
    )


def kill() -> None:
    """Half-way between the first checkpoint and the second."""
    case, steps, killed_at = SLOW_PAIR, 230, 220
    with _machines(case.pcs) as machines:
        nodes = _start(case, machines, case.pcs, nnodes="1:8", STEPS=steps)
        first = _wait(machines, lambda: next((each for each in machines if len(commits(each)) >= killed_at), None))
        (spare,) = (each for each in machines if each is not first)
        first.port.pull_cable()
        nodes[machines.index(first)].kill()
        nodes[machines.index(spare)].wait(seconds=900)
        last, resumed = commits(first)[-1], commits(spare)[0]
        weights = newest(first.lab.mac.run_folder())[1]
    with _machines(case.pcs[:1]) as machines:
        _start(case, machines, [Pc(0, 1000)], nnodes=1, STEPS=steps)[0].wait(seconds=900)
        undisturbed = newest(machines[0].lab.mac.run_folder())[1]
    is_same = all(torch.equal(weights[name], undisturbed[name]) for name in undisturbed)
    print("| Case | Killed after step | Pause | Steps redone | Same final weights |\n|---|---|---|---|---|")
    pause = resumed.time - last.time
    print(
        f"| {case.name} | {last.step} | {pause:.1f} s | {last.step - resumed.step + 1} | {'yes' if is_same else 'NO'} |"
    )
