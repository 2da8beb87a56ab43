"""Several nodes on shaped links, beside stock DDP and beside the fastest node alone."""

import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rdzv
from bench import overhead
from bench.loops.small_tasks import Sleeping
from tests.harness.lab import BIN, MAIN, Lab
from tests.harness.processes import until
from tests.workload.job import commits, trains

RACE = ["-m", "bench.loops.race"]
LOSSY_STEPS = rdzv.Sync().every  # one whole round of diloco


@dataclass(frozen=True)
class Case:
    name: str
    model: str
    rate: str
    pieces: int
    piece_seconds: tuple[float, ...]  # for each node, the fastest first
    steps: int  # of the run that is timed, from the start of its first
    modes: tuple[str, ...] = ("exact",)
    peer_steps: int | None = None  # fewer for DDP and the bare loop, where a long run would tell nothing more
    trainer_micro_batch: int | None = None  # also run train/main.py, with so many samples in a piece
    last_rate: str | None = None  # of the last node, if its link is slower


MODES = ("exact", "half", "powersgd", "diloco", "stream")
CASES = [
    Case("speeds 1 : 2 : 4, 1M parameters, 1 Gbit/s (sleep)", "1", "1gbit", 21, (0.06, 0.12, 0.24), 30, peer_steps=8),
    Case(
        "short steps, speeds 1 : 2 : 4, 1,000 parameters, 1 Gbit/s (sleep)",
        "0",
        "1gbit",
        42,
        (0.02, 0.04, 0.08),
        120,
        peer_steps=4,
        trainer_micro_batch=4,
    ),
    Case("two equal, 10M parameters, 1 Gbit/s (sleep)", "10", "1gbit", 4, (0.125, 0.125), 24, MODES),
    Case("two equal, 10M parameters, 100 Mbit/s (sleep)", "10", "100mbit", 4, (0.125, 0.125), 6, MODES),
    Case("two CPU threads, 11M-parameter GPT, 1 Gbit/s (real)", "gpt", "1gbit", 8, (0, 0), 8),
    Case(
        "three equal, 3M parameters, the third at 100 Mbit/s (sleep)",
        "3",
        "1gbit",
        6,
        (0.1,) * 3,
        12,
        last_rate="100mbit",
    ),
    Case("speeds 5 : 11, two micro-batches, 1M parameters, 1 Gbit/s (sleep)", "1", "1gbit", 2, (0.2, 0.44), 30),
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


def _started(pc: Any) -> float:
    return float((pc.folder / "started").read_text())


def _steps_per_second(pc: Any, steps: int) -> float:
    def timed() -> float | None:
        ends = {each.step: each.time for each in commits(pc)}
        return steps / (ends[steps] - _started(pc)) if steps in ends else None

    return float(until(timed, lambda: "\n".join(each.output for each in pc.lab.processes), seconds=300))


def _unconnected(case: Case, nodes: int) -> float:
    """Steps a second if the nodes never had to sync. Each runs an equal share of a step on its own."""
    with _machines(case) as (_, pcs):
        for pc, seconds in zip(pcs[:nodes], case.piece_seconds, strict=False):
            pc.python(*RACE, "bare", case.model, case.pieces // nodes, env={"PIECE_SECONDS": seconds})
        return sum(_steps_per_second(pc, case.peer_steps or case.steps) for pc in pcs[:nodes]) / nodes


def _together(case: Case, system: str) -> tuple[float, str]:
    """Steps a second, and the last node's output."""
    with _machines(case) as (lab, pcs):
        if system != "ddp":
            lab.serve()
        for rank, (pc, seconds) in enumerate(zip(pcs, case.piece_seconds, strict=True)):
            script, variables = [*RACE, system, case.model, case.pieces], {"PIECE_SECONDS": seconds, "WARMUP_STEPS": 0}
            if system == "ddp":
                static = [f"--nnodes={len(pcs)}", f"--node_rank={rank}", f"--master_addr={pcs[0].address}"]
                node = pc.start(BIN / "torchrun", *static, *script, env=variables)
            else:
                node = pc.torchrun(*script, nnodes=len(pcs), env=variables)
        steps = {"ddp": case.peer_steps, **dict.fromkeys(("powersgd", "diloco", "stream"), LOSSY_STEPS)}.get(system)
        speed = _steps_per_second(pcs[0], steps or case.steps)
        if system == "exact":
            node.expect("The cluster is")
            trains(pcs[0])  # a few more steps, so that any advice has been printed
        return speed, node.output


def _task_alone(case: Case, micro_batch: int) -> float:
    """Steps a second of a bare loop on the fastest node, with the task that train/main.py gets."""
    job = overhead.Case(case.name, Sleeping, case.pieces * micro_batch, micro_batch, case.peer_steps or case.steps)
    variables = {"SAMPLE_SECONDS": str(case.piece_seconds[0] / micro_batch)}
    with tempfile.TemporaryDirectory() as folder, chdir(folder), mock.patch.dict(os.environ, variables):
        overhead.bare(replace(job, batch=micro_batch, steps=1))  # torch sets much up at its first use
        return job.steps / overhead.bare(job, time.perf_counter)


def _with_trainer(case: Case, micro_batch: int) -> float:
    """Steps a second of train/main.py."""
    task = "~task", f"+task={{_target_: {Sleeping.__module__}.{Sleeping.__name__}}}"
    sizes = f"trainer.global_batch={case.pieces * micro_batch}", f"trainer.micro_batch={micro_batch}"
    script = MAIN, *task, *sizes, f"trainer.steps={case.steps}", "trainer.device=cpu"
    with _machines(case) as (lab, pcs):
        lab.serve()
        nodes = [
            pc.torchrun(*script, nnodes=len(pcs), env={"SAMPLE_SECONDS": seconds / micro_batch})
            for pc, seconds in zip(pcs, case.piece_seconds, strict=True)
        ]
        nodes[0].wait(seconds=300)
        began = min(map(_started, pcs))
        ends = EventAccumulator(str(lab.mac.run_folder() / "tensorboard")).Reload().Scalars("train/samples_per_second")
        return float(case.steps / (ends[case.steps - 1].wall_time - began))


def _round(case: Case) -> tuple[float, float, str]:
    stock, (exact, said) = _together(case, "ddp")[0], _together(case, "exact")
    print(f"{said}DDP {stock:.3f}, exact {exact:.3f}", file=sys.stderr)
    return stock, exact, said


def _race(case: Case, repeats: int) -> Iterator[str]:
    alone = _unconnected(case, 1)
    if case.model == "gpt":
        summed = _unconnected(case, len(case.piece_seconds))
    else:
        summed = alone * sum(case.piece_seconds[0] / seconds for seconds in case.piece_seconds)
    rounds = [_round(case) for _ in range(repeats if case.model == "gpt" else 1)]  # a sleep does not vary; a CPU does
    stock, exact, said = sorted(rounds, key=lambda each: each[1] / each[0])[(len(rounds) - 1) // 2]  # the median ratio

    def row(name: str, speed: float, forecast: str = "") -> str:
        ratios = " | ".join(f"{speed / peer:.2f}" for peer in (summed, stock, alone))
        return f"| {case.name if name == 'stock DDP' else ''} | {name} | {speed:.2f} | {ratios} | {forecast} |"

    yield row("stock DDP", stock)
    told = re.search(r"it runs at (\S+) times", said)
    yield row("exact", exact, f"{float(told[1]) * alone / exact:.2f}" if told else "")
    if case.trainer_micro_batch:
        speed, own_alone = (measure(case, case.trainer_micro_batch) for measure in (_with_trainer, _task_alone))
        of_sum = speed / own_alone * alone / summed
        yield f"| | exact, train/main.py | {speed:.2f} | {of_sum:.2f} | | {speed / own_alone:.2f} | |"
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
