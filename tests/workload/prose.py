"""A small text job for the modes that shard the model, judged against `parallel=data` in one process."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from tests.harness.lab import MAIN, WORKLOAD
from tests.workload.checker import curves, newest
from tests.workload.job import NO_TIMED_SAVES

# An epoch has three steps. The last is short, and so is the last micro-batch of each.
SETTINGS = [
    *("task=text", "task._target_=tests.workload.teamwork.Prose", "task.context=8", "task.sample_bytes=0"),
    *("trainer.precision=fp64", "trainer.global_batch=18", "trainer.micro_batch=5", "trainer.clip_norm=0.5"),
    *("trainer.eval_every=4", "schedule=constant", "optimizer.lr=0.0005", "run=it", NO_TIMED_SAVES),
]


def start_with_controls(machine, script, *arguments, pace, **options):
    (machine.folder / "pace").write_text(str(pace))
    return machine.torchrun(WORKLOAD / "teamwork.py", script, *arguments, **options)


@dataclass(frozen=True)
class ProseJob:
    folder: Path
    parallel: str = "data"
    steps: int = 100_000

    def but(self, **changes):
        return replace(self, **changes)

    def overrides(self):
        if not (path := self.folder / "text.txt").exists():
            path.write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(20)))
        return [*SETTINGS, f"task.path={path}", f"parallel={self.parallel}", f"trainer.steps={self.steps}"]

    def start(self, machine, *overrides, pace=0.5, **options):
        return start_with_controls(machine, MAIN, *self.overrides(), *overrides, pace=pace, **options)


def check_alike(run, plain, first_step=1):
    (manifest, weights), (expected, expected_weights) = newest(run), newest(plain)
    assert manifest.position.step == expected.position.step
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-9)
    assert manifest.position.validation == pytest.approx(expected.position.validation, abs=1e-9)
    for tag in ("train/loss", "val/loss"):
        curve = {step: value for step, value in curves(plain)[tag] if step >= first_step}
        assert [step for step, _ in curves(run)[tag]] == list(curve)
        assert dict(curves(run)[tag]) == pytest.approx(curve, rel=1e-6)
