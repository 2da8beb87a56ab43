"""`task=chat`: one worker beside TRL, two nodes on a slow link, and an export in a venv that has no rdzv."""

import importlib.util
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from scripts.install import TORCH
from tests.harness.lab import MAIN, ROOT, Lab
from tests.harness.processes import until
from train.tasks.chat.conversations import read_conversations
from train.tasks.chat.model import load_template
from train.tasks.chat.samples import tokenize
from train.tasks.pretrained import find_pretrained

MODEL = os.environ.get("BENCH_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
WORDS = "the a light door water road is was near under old green runs keeps finds and but with from every".split()  # noqa: SIM905
QUIET = ["task.sample_tokens=0", "checkpoint.every_seconds=9999", "run=bench"]
ANSWER = """
import importlib.util, sys
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

assert not importlib.util.find_spec("rdzv")
base, folder, prompt = sys.argv[1:]
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="float32"), folder)
tokenizer = AutoTokenizer.from_pretrained(folder)
messages = [{"role": "user", "content": prompt}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
written = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs.input_ids.shape[1] :]
print(tokenizer.decode(written, skip_special_tokens=True).strip())
"""


@dataclass(frozen=True)
class Case:
    shape: str  # of the model whose adapter is synced
    tokens_a_second: int  # of the GPU that the sleep stands in for
    batch: int
    settings: tuple[str, ...]
    steps: int = 3  # that are timed

    @property
    def name(self) -> str:
        return " ".join([self.shape, f"batch={self.batch}", *self.settings])


CASES = [
    Case("1.5B", 1500, 16, ("sync=exact",)),
    Case("1.5B", 1500, 64, ("sync=half",), steps=2),
    Case("1.5B", 1500, 16, ("sync=diloco", "sync.warmup_steps=1"), steps=64),
    Case("135M", 1500, 64, ("sync=exact",), steps=2),
]


def _write_rows(path: Path, rows: int, mean_words: int) -> Path:
    """Questions and answers whose lengths vary as those of real ones do: most are short, and some are long."""
    draw = random.Random(0)

    def message(role: str, words: float) -> dict[str, str]:
        count = min(round(4 * words), 1 + round(words * draw.lognormvariate(-0.25, 0.7)))
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=count))}

    chats = [[message("user", mean_words / 3), message("assistant", 2 * mean_words / 3)] for _ in range(rows)]
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


def _run(*command: object, folder: Path, with_project: bool = True) -> str:
    paths = [str(ROOT), os.environ.get("PYTHONPATH", "")] if with_project else []
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[:3]} failed:\n{done.stderr.strip()}")
    return done.stdout


def _updates(output: str) -> list[tuple[float, int]]:
    """The time and the peak memory after each."""
    return [(float(time), int(peak)) for time, peak in re.findall(r"METER (\S+) (\d+)\n", output)]


def one_worker(repeats: int) -> None:
    """A step is an epoch, so each system trains on the same tokens at every step. The first step is not timed."""
    batch, micro_batch, steps = 16, 4, 2
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows, few = _write_rows(folder / "rows.jsonl", batch, 60), _write_rows(folder / "few.jsonl", 1, 9)
        base = find_pretrained(MODEL)
        tokens = sum(tokenize(read_conversations(rows), load_template(base), 1024, "Benchmark").lengths)
        ours = ["-m", "bench.loops.chat_ours", "task=chat", f"task.model={base.folder}", f"task.path={rows}", *QUIET]
        ours += [f"task.validation_path={few}", f"trainer.steps={steps}"]
        ours += [f"trainer.global_batch={batch}", f"trainer.micro_batch={micro_batch}"]
        systems: dict[str, list[Any]] = {"`task=chat`": ours}
        if importlib.util.find_spec("trl"):
            trl = ["-m", "bench.loops.chat_trl", base.folder, rows, batch, micro_batch, steps]
            systems |= {"`SFTTrainer`": [*trl, "random"], "`SFTTrainer`, grouped by length": [*trl, "group_by_length"]}
        else:
            print("TRL is left out. To measure it too: pip install trl")
        results: dict[str, list[tuple[float, float]]] = {system: [] for system in systems}
        for _ in range(repeats):
            for system, arguments in systems.items():
                with tempfile.TemporaryDirectory() as empty:
                    (started, _), *_, (ended, peak) = _updates(_run(sys.executable, *arguments, folder=Path(empty)))
                results[system].append(((steps - 1) * tokens / (ended - started), peak / 1e6))
    print("| System | Tokens a second | Peak memory, MB |\n|---|---|---|")
    for system, readings in results.items():
        speed, memory = map(median, zip(*readings, strict=True))
        print(f"| {system} | {speed:,.0f} | {memory:,.0f} |")


def _seconds_a_step(case: Case, nodes: int) -> float:
    """A step is an epoch, so every step has the same work. One node alone has no merges to wait for."""
    settings, steps = (case.settings, case.steps) if nodes > 1 else ((), 2)
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder), on_lan=True)
        try:
            rows = _write_rows(lab.folder / "rows.jsonl", case.batch, 400)
            task = ["task=chat", "task._target_=bench.loops.chat_stand_in.StandIn", f"task.path={rows}", *QUIET]
            task += [f"task.model={find_pretrained(MODEL).folder}", f"task.validation_path={rows}"]
            task += [f"trainer.global_batch={case.batch}", "trainer.micro_batch=2", *settings]
            task += ["trainer.steps=9999", "trainer.eval_every=9999"]
            variables = {"MODEL_SHAPE": case.shape, "TOKENS_A_SECOND": case.tokens_a_second}
            lab.serve()
            started = []
            for pc in map(lab.machine, "ab"[:nodes]):
                pc.port.limit("100mbit")
                started.append(pc.torchrun(MAIN, *task, nnodes=nodes, env=variables))
            until(lambda: len(_updates(started[0].output)) > steps + 1, lambda: started[0].output, seconds=280)
            times = [time for time, _ in _updates(started[0].output)]
            return (times[steps + 1] - times[1]) / steps
        finally:
            lab.close()


def two_nodes(only: str) -> None:
    print("| Adapter of, and settings | Seconds a step, alone | On two nodes | Speed-up |\n|---|---|---|---|")
    for case in CASES:
        if only in case.name:
            alone, together = _seconds_a_step(case, 1), _seconds_a_step(case, 2)
            print(f"| {case.name} | {alone:.2f} | {together:.2f} | {alone / together:.2f} |", flush=True)


def export() -> None:
    prompts = ["Kill the lights in the cellar", "Make it 19 degrees in the nursery"]
    with tempfile.TemporaryDirectory() as name:
        folder, python = Path(name), Path(name, "venv/bin/python")
        task = ["task=chat", f"task.model={MODEL}", f"task.path={ROOT / 'examples/home_commands.jsonl'}", *QUIET]
        shorter = ["trainer.steps=12", "trainer.global_batch=4", "optimizer.lr=0.001"]
        _run(sys.executable, MAIN, *task, *shorter, folder=folder)
        greedy = [sys.executable, ROOT / "train/generate.py", "bench", "--temperature=0", "--tokens=32"]
        own = [_run(*greedy, prompt, folder=folder).strip() for prompt in prompts]
        _run(sys.executable, ROOT / "train/export.py", "bench", "adapter", folder=folder)
        _run(sys.executable, "-m", "venv", "venv", folder=folder)
        install = [python, "-m", "pip", "install", "--no-compile", *TORCH, "transformers", "peft"]
        _run(*install, folder=folder, with_project=False)
        exported = [
            _run(python, "-c", ANSWER, MODEL, "adapter", each, folder=folder, with_project=False).strip()
            for each in prompts
        ]
    print("| Prompt | The run's answer | The same in a fresh venv |\n|---|---|---|")
    for prompt, ours, theirs in zip(prompts, own, exported, strict=True):
        print(f"| {prompt} | `{ours!r}` | {'yes' if ours == theirs else f'no: `{theirs!r}`'} |")
