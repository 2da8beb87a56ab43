"""Several nodes on shaped links, beside stock DDP and beside the fastest node alone."""

import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low
from typing import Any

import rdzv
from tests.harness.lab import BIN, Lab
from tests.harness.processes import until
from tests.workload.job import commits, trains

RACE = ["-m", "bench.loops.race"]
SETTLING_STEPS = 5
SECONDS = 12  # that each system is timed for, at least


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    rate: str
    pieces: int
    piece_seconds: tuple[float, ...]  # for each node, the fastest first
    modes: tuple[str, ...] = ("exact",)
    last_rate: str | None = None  # of the last node, if its link is slower


MODES = ("exact", "half", "powersgd", "diloco")
CASES = [
    Case("speeds 1 : 2 : 4, 1M parameters, 1 Gbit/s (sleep)", "1", "1gbit", 21, (0.06, 0.12, 0.24)),
    Case("two equal, 10M parameters, 1 Gbit/s (sleep)", "10", "1gbit", 4, (0.125, 0.125), MODES),
    Case("two equal, 10M parameters, 100 Mbit/s (sleep)", "10", "100mbit", 4, (0.125, 0.125), MODES),
    Case("two CPU threads, 11M-parameter GPT, 1 Gbit/s (real)", "gpt", "1gbit", 8, (0, 0)),
    Case(
        "three equal, 3M parameters, the third at 100 Mbit/s (sleep)", "3", "1gbit", 6, (0.1,) * 3, last_rate="100mbit"
    ),
    Case("speeds 5 : 11, two micro-batches, 1M parameters, 1 Gbit/s (sleep)", "1", "1gbit", 2, (0.2, 0.44)),
]


@contextmanager
def _machines(case: Case) -> Iterator[tuple[Any, list[Any]]]:
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), on_lan=True)
        try:
            # An address as a host name resolves without DNS, which stock torchrun needs.
            pcs = [lab.machine(f"10.77.0.{2 + number}") for number in range(len(case.piece_seconds))]
            for pc in pcs:
                pc.port.limit((pc is pcs[-1] and case.last_rate) or case.rate)
            yield lab, pcs
        finally:
            lab.close()


def _steps_per_second(pc: Any, after: int, multiple: int = 1) -> float:
    def timed() -> float | None:
        done = commits(pc)[after - 1 :]
        steps = (len(done) - 1) // multiple * multiple
        if steps < 3:
            return None
        seconds = done[steps].time - done[0].time
        return steps / seconds if seconds > SECONDS else None

    return float(until(timed, lambda: "\n".join(each.output for each in pc.lab.processes), seconds=300))


def _unconnected(case: Case, nodes: int) -> float:
    """Steps a second if the nodes never had to sync. Each runs an equal share of a step on its own."""
    with _machines(case) as (_, pcs):
        for pc, seconds in zip(pcs[:nodes], case.piece_seconds, strict=False):
            pc.python(*RACE, "bare", case.model, case.pieces // nodes, env={"PIECE_SECONDS": seconds})
        return sum(_steps_per_second(pc, after=2) for pc in pcs[:nodes]) / nodes


def _together(case: Case, system: str) -> tuple[float, str]:
    """Steps a second, and the last node's output."""
    with _machines(case) as (lab, pcs):
        if system != "ddp":
            lab.serve()
        for rank, (pc, seconds) in enumerate(zip(pcs, case.piece_seconds, strict=True)):
            script, variables = [*RACE, system, case.model, case.pieces], {"PIECE_SECONDS": seconds}
            if system == "ddp":
                static = [f"--nnodes={len(pcs)}", f"--node_rank={rank}", f"--master_addr={pcs[0].address}"]
                node = pc.start(BIN / "torchrun", *static, *script, env=variables)
            else:
                node = pc.torchrun(*script, nnodes=len(pcs), env=variables)
        multiple = rdzv.Sync().every if system == "diloco" else 1
        speed = _steps_per_second(pcs[0], 2 if system == "ddp" else SETTLING_STEPS, multiple)
        if system == "exact":
            node.expect("The cluster is")
            trains(pcs[0])  # a few more steps, so that any advice has been printed
        return speed, node.output


def _round(case: Case) -> tuple[float, float, float, float, str]:
    alone = _unconnected(case, 1)
    if case.model == "gpt":
        summed = _unconnected(case, len(case.piece_seconds))
    else:
        summed = alone * sum(case.piece_seconds[0] / seconds for seconds in case.piece_seconds)
    stock, (exact, said) = _together(case, "ddp")[0], _together(case, "exact")
    print(f"{said}alone {alone:.3f}, summed {summed:.3f}, DDP {stock:.3f}, exact {exact:.3f}", file=sys.stderr)
    return alone, summed, stock, exact, said


def _race(case: Case, repeats: int) -> Iterator[str]:
    rounds = [_round(case) for _ in range(repeats if case.model == "gpt" else 1)]  # a sleep does not vary; a CPU does
    alone, summed, stock, exact = map(median_low, zip(*(each[:4] for each in rounds), strict=True))
    said = next(each[4] for each in rounds if each[3] == exact)

    def row(name: str, speed: float, forecast: str = "") -> str:
        ratios = " | ".join(f"{speed / peer:.2f}" for peer in (summed, stock, alone))
        return f"| {case.name if name == 'stock DDP' else ''} | {name} | {speed:.2f} | {ratios} | {forecast} |"

    yield row("stock DDP", stock)
    told = re.search(r"it runs at (\S+) times", said)
    yield row("exact", exact, f"{float(told[1]) * alone / exact:.2f}" if told else "")
    forecasts = {
        change: exact * float(gain) for change, gain in re.findall(r"  ([^,\n]*).*: (\S+) times as fast", said)
    }
    for mode in case.modes[1:]:
        speed, forecast = _together(case, mode)[0], forecasts.get(f"sync={mode}")
        yield row(mode, speed, f"{forecast / speed:.2f}" if forecast else "")
    for change, forecast in forecasts.items():
        if larger := re.match(r"trainer.global_batch ([248]) times", change):
            factor = int(larger[1])
            speed = factor * _together(replace(case, pieces=factor * case.pieces), "exact")[0]
        elif change == "trainer.micro_batch half as large":
            halved = tuple(seconds / 2 for seconds in case.piece_seconds)
            speed = _together(replace(case, pieces=2 * case.pieces, piece_seconds=halved), "exact")[0]
        elif change == f"leaving 10.77.0.{1 + len(case.piece_seconds)} out":
            speed = _together(replace(case, piece_seconds=case.piece_seconds[:-1], last_rate=None), "exact")[0]
        else:
            continue
        yield row(f"exact, {change}", speed, f"{forecast / speed:.2f}")


def run(repeats: int, only: str) -> None:
    print("| Case | System | Batches a second | ÷ summed speeds | ÷ DDP | ÷ fastest alone | Forecast ÷ measured |")
    print("|---" * 7 + "|")
    for case in CASES:
        if only in case.name:
            for row in _race(case, repeats):
                print(row, flush=True)
