"""The CPU time of a step with almost no compute, as beside a fast GPU: the Trainer against a bare DataLoader loop."""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from itertools import chain, repeat

import torch
from torch.utils.data import DataLoader

from bench.loops.small_tasks import Deep, Tiny, TinyOnTensors
from tests.in_process.trainers import make_trainer
from train.schedules import Cosine

FIRST_STEPS = 3  # a run of only these is subtracted, which leaves out the start and the last checkpoint


@dataclass(frozen=True)
class Case:
    name: str
    task: type[Tiny]
    batch: int
    micro_batch: int
    steps: int


CASES = [
    Case("tiny", Tiny, 32, 32, 2000),
    Case("tiny, on a `TensorDataset`", TinyOnTensors, 32, 32, 2000),
    Case("tiny", Tiny, 512, 512, 300),
    Case("tiny", Tiny, 512, 32, 120),
    Case("100 layers with BatchNorm", Deep, 32, 32, 80),
]


def ours(case: Case) -> float:
    """All threads' CPU seconds for the whole run, with its start, its curves and its last checkpoint."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        task = f"+task={{_target_: {case.task.__module__}.{case.task.__name__}}}"
        sizes = f"trainer.global_batch={case.batch}", f"trainer.micro_batch={case.micro_batch}"
        others = f"trainer.steps={case.steps}", "trainer.device=cpu", f"output_dir='{folder}'"
        trainer = make_trainer(["~task", task, *sizes, *others])
        started = time.process_time()
        trainer.run()
        return time.process_time() - started


def bare(case: Case, clock: Callable[[], float] = time.process_time) -> float:
    """The Trainer's defaults in an ordinary loop. It logs nothing and saves nothing."""
    task, cosine, pieces = case.task(), Cosine(warmup_steps=20), case.batch // case.micro_batch
    model = task.build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: cosine(done + 1, case.steps))
    batches = chain.from_iterable(repeat(DataLoader(task.build_data()[0], case.micro_batch, shuffle=True)))
    started = clock()
    for _ in range(case.steps):
        optimizer.zero_grad()
        for _ in range(pieces):
            loss, _ = task.loss(model, next(batches))
            (loss / pieces if pieces > 1 else loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return clock() - started


def seconds_a_step(loop: Callable[[Case], float], case: Case) -> float:
    short, long = (loop(replace(case, steps=FIRST_STEPS + more)) for more in (0, case.steps))
    return (long - short) / case.steps


def run(repeats: int) -> None:
    torch.set_num_threads(1)
    ours(replace(CASES[0], steps=FIRST_STEPS))  # torch imports much at its first use
    print("| Model | Batch | Micro-batch | CPU time a step | Bare loop | Ratio |\n|---|---|---|---|---|---|")
    for case in CASES:
        pairs = [(seconds_a_step(ours, case), seconds_a_step(bare, case)) for _ in range(repeats)]
        times = " | ".join(f"{statistics.median(each) * 1e3:.2f} ms" for each in zip(*pairs, strict=True))
        ratio = statistics.median(own / other for own, other in pairs)
        print(f"| {case.name} | {case.batch} | {case.micro_batch} | {times} | {ratio:.2f} |", flush=True)
