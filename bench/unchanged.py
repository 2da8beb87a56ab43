"""What a model with a frozen base costs to save, upload, heal and resume, beside what it trains."""

import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, nn

from bench.checkpoints import peak_growth
from rdzv.worker.checkpoints.state import State
from tests.harness.lab import ROOT
from tests.in_process import workload
from tests.in_process.run import ThreadRun
from tests.in_process.traffic import count_traffic
from train.tasks.chat import Chat

Case = tuple[Callable[[], nn.Module], Callable[[Any], Tensor], Callable[[nn.Module], list[str]]]
"""How to build the model, its loss, and its reloaded weights."""


def _lora(quantize: Any) -> Case:
    data = next(ROOT.glob("examples/*.jsonl"))
    task = Chat("HuggingFaceTB/SmolLM2-135M-Instruct", str(data), None, 256, 16, 32, quantize, False, 0)
    tokens = torch.arange(4)[None]
    return task.build_model, lambda model: model(tokens, labels=tokens).loss, task.reloaded_weights


def _frozen_base(layers: int) -> Case:
    """Each layer has 134 MB."""

    def build() -> nn.Module:
        torch.manual_seed(0)
        base = [nn.Linear(4096, 4096, dtype=torch.float64).requires_grad_(False) for _ in range(layers)]
        return nn.Sequential(*base, nn.Linear(4096, 8, dtype=torch.float64))

    return build, lambda model: model(torch.ones(4096, dtype=torch.float64)).square().mean(), lambda _: []


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _measure(name: str, case: Case, folder: Path, patch: pytest.MonkeyPatch) -> str:
    """One node saves, a second joins it and saves, and a third resumes from the hub. All start with an empty disk."""
    build, loss_of, reloaded = case
    models = [build() for _ in range(3)]
    parts = [(model, torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)) for model in models]
    for model, optimizer in parts:  # so that what a step itself needs is allocated before memory is measured
        loss_of(model).backward()
        optimizer.zero_grad()
    trained = 3 * sum(each.nbytes for each in State({"model": models[0]}).trainable())
    base = sum({each.data_ptr(): each.nbytes for each in models[0].state_dict().values()}.values()) - trained // 3
    patch.setattr(workload, "build", iter(parts).__next__)
    patch.setattr(workload, "PIECES", 2)
    patch.setattr(workload, "loss_of", lambda model, *_: loss_of(model))
    traffic = count_traffic(patch)
    settings = {"evaluate_every": None, "reloaded_weights": reloaded(models[0])}
    with closing(ThreadRun(folder, patch, **settings)) as run, peak_growth(os.getpid()) as memory:
        (first,) = run.start("a")
        (second := run.node("b").start()).trains(workers=2)
        first.kill()
        second.trains(workers=1)
        second.order_to_leave()
        second.wait("left")
        del traffic["upload"]
        (third := run.node("c").start()).trains(workers=1)
        third.order_to_leave()
        third.wait("left")
    save = _size_of(max(third.run_folder.glob("checkpoints/step-*")))
    moved = save, traffic["upload"], traffic["heal", "b"], traffic["download", "c"]
    ratios = " | ".join(f"{each / trained:.3f}" for each in moved)
    on_hub = _size_of(run.mac.run_folder) / 1e6
    growth = "" if settings["reloaded_weights"] else f"{memory[0]:.0f}"  # a language model's steps would swamp it
    return f"| {name} | {base / 1e6:,.0f} | {trained / 1e6:.1f} | {ratios} | {on_hub:,.0f} | {growth} |"


def run() -> None:
    print("| Model | Base, MB | Trained, MB | Save | Upload | Heal | Resume | Run on the hub, MB | Memory, +MB |")
    print("|---" * 9 + "|")
    cases: dict[str, Callable[[], Case]] = {
        "a frozen base of 2 GB": lambda: _frozen_base(15),
        "a frozen base of 134 MB": lambda: _frozen_base(1),
        "LoRA": lambda: _lora(None),
        "QLoRA": lambda: _lora("4bit"),
    }
    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            print(_measure(name, case(), Path(folder), patch), flush=True)
