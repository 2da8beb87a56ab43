"""What train/main.py costs one worker, beside a bare loop: 50M parameters on a GPU, or 11M on one CPU thread."""

import os
import random
import statistics
import subprocess
import sys
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Case:
    size: str
    context: int
    batch: int
    micro_batch: int
    warm_up: int
    steps: int


def _python(*arguments: object, timeout: float | None) -> str:
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, errors="replace", timeout=timeout)
    if done.returncode:
        raise RuntimeError(f"{arguments[0]} failed:\n{done.stderr.strip()}")
    return done.stdout


def _ours(case: Case, timeout: float | None) -> float:
    total = case.warm_up + case.steps
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        letters = int(1.06 * total * case.batch * case.context)
        text.write_text("".join(random.choices("abcdefghijklmnopqrstuvwxyz \n", k=letters)))
        _python(
            "train/main.py",
            *("task=text", f"task.path={text}", f"task.size={case.size}", f"task.context={case.context}"),
            *("task.sample_bytes=0", "optimizer.lr=1e-4", f"output_dir={folder}", "run=bench"),
            *(f"trainer.global_batch={case.batch}", f"trainer.micro_batch={case.micro_batch}"),
            *(f"trainer.steps={total}", f"trainer.eval_every={total}"),
            timeout=timeout,
        )
        points = EventAccumulator(str(Path(folder, "runs/bench/tensorboard"))).Reload().Scalars("train/loss")
    return float(case.steps * case.batch * case.context / (points[-1].wall_time - points[case.warm_up - 1].wall_time))


def measure(case: Case, timeout: float | None = None) -> tuple[float, float]:
    """Tokens a second: ours, and the bare loop's. Each gets `timeout` seconds."""
    return _ours(case, timeout), float(_python("bench/loops/bare.py", *astuple(case), timeout=timeout))


def run(repeats: int) -> None:
    on_gpu = torch.cuda.is_available()
    case = Case("large", 256, 128, 16, 20, 150) if on_gpu else Case("medium", 128, 8, 4, 3, 12)
    pairs = [measure(case) for _ in range(repeats)]
    ours, bare = map(statistics.median, zip(*pairs, strict=True))
    device = torch.cuda.get_device_name() if on_gpu else "one CPU thread"
    print("| Device | `task.size` | Tokens a second | Bare loop | Ratio |\n|---|---|---|---|---|")
    print(f"| {device} | {case.size} | {ours:,.0f} | {bare:,.0f} | {ours / bare:.2f} |")
