"""What each lossy mode costs at equal samples, on real data: two runs from scratch, and a LoRA fine-tune.

Each worker is a process of train/main.py. All get equal shares, so a result does not depend on the machine's load.
"""

import multiprocessing
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path

import rdzv
from bench.loops.equal_shares import work
from tests.workload.checker import newest
from train.tasks.corpus import python_manual

EXAMPLE_CHATS = Path(__file__).resolve().parents[1] / "examples" / "home_commands.jsonl"
HELD_OUT_CHATS = 40  # of its 200
TASKS = {  # the metric, the global batch, and the other settings
    "fashion": ("accuracy", 128, ["task=fashion"]),
    "text": (
        "loss",
        32,
        ["task=text", "task.context=64", "task.sample_bytes=0", "trainer.steps=1000", "trainer.eval_every=1000"],
    ),
    "chat": (
        "loss",
        8,
        [
            *("task=chat", "task.model=distilbert/distilgpt2", "task.sample_tokens=0", "trainer.precision=bf16"),
            *("task.gradient_checkpointing=false", "trainer.steps=30"),
        ],
    ),
}
MOST_WORKERS = 4
# `exact` gives the same on any number of workers. `stream` on one is the control: what it does without any merging.
CASES = (("exact", 1), ("stream", 2), ("stream", 4), ("stream", 1), ("half", 2), ("powersgd", 2), ("diloco", 2))
MODES = ("exact", "half", "powersgd", "diloco", "stream")
NO_SAVES = "checkpoint.every_seconds=86400"  # a save makes diloco merge, at a step that depends on the clock


def overrides_of(task: str, workers: int = 2) -> list[str]:
    """Dropout follows the micro-batches, so a task that has it keeps the same ones on any number of workers."""
    _, batch, settings = TASKS[task]
    pieces = workers if task == "text" else MOST_WORKERS
    return [*settings, f"trainer.global_batch={batch}", f"trainer.micro_batch={batch // pieces}", *_data_of(task)]


def _data_of(task: str) -> list[str]:
    if task == "text":
        return [f"task.path={rdzv.cached('text/python-manual.txt', python_manual)}"]
    if task == "chat":
        rows = EXAMPLE_CHATS.read_bytes().splitlines(keepends=True)
        training = rdzv.cached("bench/chat-training.jsonl", lambda: b"".join(rows[:-HELD_OUT_CHATS]))
        validation = rdzv.cached("bench/chat-validation.jsonl", lambda: b"".join(rows[-HELD_OUT_CHATS:]))
        return [f"task.path={training}", f"task.validation_path={validation}"]
    return []


def score(task: str, overrides: Sequence[str], workers: int) -> float:
    started, arguments = time.monotonic(), [*overrides_of(task, workers), NO_SAVES, "run=bench", *overrides]
    context = multiprocessing.get_context("forkserver")  # so that torch is imported once
    context.set_forkserver_preload(["train.loop", "torch._dynamo", "peft", "bench.loops.equal_shares"])
    with tempfile.TemporaryDirectory() as name:
        folder, launch = Path(name), {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
        processes = []
        for rank in range(workers):
            environment = launch | {"RANK": str(rank), "WORLD_SIZE": str(workers)}
            own = [*arguments, f"output_dir={folder / str(rank)}"]
            processes.append(context.Process(target=work, args=[own, environment, folder / f"{rank}.log"]))
            processes[-1].start()
        try:
            while running := [each.sentinel for each in processes if each.is_alive()]:
                wait(running)
                if any(each.exitcode for each in processes):
                    break
            if any(each.exitcode for each in processes):
                raise RuntimeError("\n".join(log.read_text(encoding="utf-8") for log in folder.glob("*.log")))
        finally:
            for each in processes:
                each.kill()
        result = float(newest(folder / "0/runs/bench")[0].position.validation[TASKS[task][0]])
    print(
        f"{task} on {workers}, {' '.join(overrides)}: {result:.4f} ({time.monotonic() - started:.0f} s)",
        file=sys.stderr,
    )
    return result


def run(seeds: int, only: str) -> None:
    """`only` picks among names such as "text stream on 2"."""
    print("| Task | `sync` | Workers | Each seed | Mean | Against `exact` |\n|---|---|---|---|---|---|")
    for task, (metric, _, _) in TASKS.items():
        chosen = [(mode, workers) for mode, workers in CASES if only in f"{task} {mode} on {workers}"]
        exact = None
        for mode, workers in dict.fromkeys([CASES[0], *chosen] if chosen else []):
            scores = [score(task, [f"sync={mode}", f"seed={seed}"], workers) for seed in range(seeds)]
            mean = statistics.mean(scores)
            exact = mean if exact is None else exact
            gap = f"{100 * (mean - exact):+.2f} points" if metric == "accuracy" else f"{mean / exact - 1:+.1%}"
            each = ", ".join(f"{one:.4f}" for one in scores)
            print(f"| {task}, {metric} | `{mode}` | {workers} | {each} | {mean:.4f} | {gap} |", flush=True)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
