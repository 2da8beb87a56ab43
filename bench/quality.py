"""What each lossy mode costs at equal samples: both tasks, real data, two nodes."""

import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import rdzv
from tests.harness.lab import MAIN, Lab
from tests.workload.checker import newest
from train.tasks.corpus import python_manual

TASKS = {
    "fashion": ("accuracy", ["task=fashion"]),
    "text": (
        "loss",
        [
            *("task=text", "task.context=64", "task.sample_bytes=0", "trainer.steps=1000", "trainer.eval_every=1000"),
            *("trainer.global_batch=32", "trainer.micro_batch=16"),
        ],
    ),
}
MODES = ("exact", "half", "powersgd", "diloco")


def overrides_of(task: str) -> list[str]:
    data = [f"task.path={rdzv.cached('text/python-manual.txt', python_manual)}"] if task == "text" else []
    return [*TASKS[task][1], *data]


def score(task: str, overrides: Sequence[str]) -> float:
    metric, settings = TASKS[task][0], overrides_of(task)
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        try:
            lab.serve()
            for node in [lab.machine(name).torchrun(MAIN, *settings, *overrides, nnodes=2) for name in "ab"]:
                node.wait(seconds=900)
            result = float(newest(lab.mac.run_folder())[0].position.validation[metric])
        finally:
            lab.close()
    print(f"{task} {' '.join(overrides)}: {result:.4f}", file=sys.stderr)
    return result


def run(seeds: int, only: str) -> None:
    print("| Task | `sync` | Each seed | Mean | Against `exact` |\n|---|---|---|---|---|")
    for task, (metric, _) in TASKS.items():
        if only not in task:
            continue
        means: dict[str, float] = {}
        for mode in MODES:
            scores = [score(task, [f"sync={mode}", f"seed={seed}"]) for seed in range(seeds)]
            mean = means[mode] = statistics.mean(scores)
            gap = (
                f"{100 * (mean - means['exact']):+.2f} points"
                if metric == "accuracy"
                else f"{mean / means['exact'] - 1:+.1%}"
            )
            each = ", ".join(f"{one:.4f}" for one in scores)
            print(f"| {task}, {metric} | {mode} | {each} | {mean:.4f} | {gap} |", flush=True)
