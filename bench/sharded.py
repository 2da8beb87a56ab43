"""The 50M-parameter GPT on two nodes and 1 Gbit/s, in each `parallel` mode: memory and speed."""

import json
import re
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from tests.harness.lab import Lab
from train.tasks.corpus import python_manual

STEPS, BATCH, CONTEXT = 4, 16, 64
SETTINGS = [
    "task=text",
    "task.size=large",
    f"task.context={CONTEXT}",
    "task.sample_bytes=0",
    "checkpoint.every_seconds=9999",
    f"trainer.global_batch={BATCH}",
    "trainer.micro_batch=2",
]


def _readings(node: Any, moment: str) -> list[dict[str, Any]]:
    found = map(json.loads, re.findall(r"METER (\{.*\})", node.output))
    return [each for each in found if each["moment"] == moment and (moment != "step" or each["held"])]


def _peak_growth(nodes: list[Any], moment: str) -> float:
    """The most megabytes that a node has needed by this moment, beyond what it needed before it built the model."""
    growths = [_readings(node, moment)[-1]["peak"] - _readings(node, "empty")[0]["peak"] for node in nodes]
    return float(max(growths) / 1e6)


def _measure(mode: str, text: bytes) -> tuple[float, ...]:
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), on_lan=True)
        try:
            (path := lab.folder / "text.txt").write_bytes(text)
            pcs = [lab.machine(name) for name in "ab"]
            for pc in pcs:
                pc.port.limit("1gbit")
            lab.serve()
            command = ["-m", "bench.loops.metered", *SETTINGS, f"task.path={path}", f"parallel={mode}"]
            first = [pc.torchrun(*command, f"trainer.steps={STEPS}", nnodes=2) for pc in pcs]
            for node in first:
                node.wait()
            resumed = [pc.torchrun(*command, f"trainer.steps={STEPS + 1}", nnodes=2) for pc in pcs]
            for node in resumed:
                node.expect(r'"ready".*\}')
            print(*(node.output for node in first + resumed), file=sys.stderr)
            seconds = median(later["time"] - each["time"] for each, later in pairwise(_readings(first[0], "step")))
            held = max(_readings(node, "step")[-1]["held"] for node in first) / 1e6
            peaks = _peak_growth(first, "step"), _peak_growth(first, "ready"), _peak_growth(resumed, "ready")
            return BATCH * CONTEXT / seconds, held, *peaks
        finally:
            lab.close()


def run() -> None:
    columns = [
        "Tokens a second",
        "Model and optimizer, MB",
        "Peak in training, MB",
        "At a start, MB",
        "At a resume, MB",
    ]
    print(f"| `parallel` | {' | '.join(columns)} |\n" + "|---" * 6 + "|")
    text, baseline = python_manual()[:20_000], None
    for mode in ("data", "fsdp", "pipeline", "tensor"):
        figures = _measure(mode, text)
        baseline = baseline or figures
        cells = [f"{own:,.0f} ({own / theirs:.2f})" for own, theirs in zip(figures, baseline, strict=True)]
        print(f"| `{mode}` | {' | '.join(cells)} |", flush=True)
