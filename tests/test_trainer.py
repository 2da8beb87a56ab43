"""The Trainer in one process: what it reports, and its evaluation outside a run."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import rdzv
from tests.in_process.trainers import case, through_faults
from tests.workload.checker import curves, newest
from tests.workload.job import Job
from tests.workload.ordinary import Regression, assert_ends_as, batches, plain_loop
from tests.workload.prose import ProseJob
from train import evaluate
from train.hydra_app import run_with_hydra

TOY = Job(steps=5).overrides()


def test_a_terminal_gets_a_progress_bar(train_here, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    (*_, last) = (line for line in train_here(*TOY).splitlines() if "step 5/5  loss" in line)
    assert re.search(r"[━-]{9}.*step 5/5  loss \S+  \S+ samples/s  \S+ left  1 node", last)


@pytest.mark.parametrize(("mode", "samples"), [("data", [2, 3]), ("fsdp", []), ("pipeline", [])])
def test_every_mode_reports_alike_but_only_a_whole_model_gives_samples(train_here, tmp_path, mode, samples):
    output = train_here(*ProseJob(tmp_path, mode, steps=3).overrides(), "trainer.eval_every=2", "task.sample_bytes=1")
    lines = "Run it: 3 steps, ", "step 1/3  loss ", "step 2/3  val/", "step 3/3  val/", "Result: val/"
    assert re.search("(?s)" + ".*".join(lines), output)
    steps = {tag: [step for step, _ in points] for tag, points in curves(Path("outputs/runs/it")).items()}
    assert steps["train/lr"] == steps["train/samples_per_second"] == steps["train/loss"] == [1, 2, 3]
    assert (steps["config"], steps["val/loss"], steps.get("samples", [])) == ([1], [2, 3], samples)


def test_evaluate_gives_the_runs_own_last_evaluation_in_any_mode(train_here, monkeypatch, capsys):
    train_here(*TOY, "run=it")
    expected = newest(Path("outputs/runs/it"))[0].position.validation
    monkeypatch.setattr(sys, "argv", ["evaluate.py", *TOY, "trainer.init_from=it", "parallel=pipeline"])
    run_with_hydra(evaluate.main)
    assert capsys.readouterr().out == f"val/accuracy {expected['accuracy']:.4f}  val/loss {expected['loss']:.4f}\n"

    sys.argv.append("task.validation=0")
    with pytest.raises(rdzv.RdzvError, match="no validation data"):
        run_with_hydra(evaluate.main)


def test_other_data_is_refused_by_its_fingerprint(train_here):
    train_here(*TOY, "run=it")
    Path("data-seed").write_text("7")
    with pytest.raises(rdzv.RdzvError, match="data: 101 samples"):
        train_here(*TOY, "run=it")


def test_a_task_ends_as_a_plain_loop_does_through_a_kill_a_heal_and_a_resume(tmp_path):
    run, task = through_faults(tmp_path, case(Regression)), Regression()
    *_, model = plain_loop(task, batches(task.build_data()[0]))
    assert_ends_as(run.mac.run_folder, model)


class Odd(Regression):
    def __init__(self, kind):
        self.kind, self.scale, self.head = kind, nn.Parameter(torch.ones(())), nn.Linear(1, 1)

    def loss(self, model, batch):
        loss, _ = super().loss(model, batch)
        match self.kind:
            case "constant" if batch[1][0] > 0:
                return torch.tensor(0), {}
            case "detached":
                return loss.detach(), {}
            case "outside":
                return loss * self.scale, {}
            case "unmoved":
                return self.head(loss[None]), {}
        return loss, {"note": "good"} if self.kind == "text" else {}


def test_a_constant_loss_adds_no_gradient(train_here):
    train_here(*case(Odd), "+task.kind=constant", "trainer.micro_batch=32", "run=it")
    kept = [batch for batch in batches(Regression().build_data()[0]) if batch[1][0] <= 0]
    assert 0 < len(kept) < 12
    *_, model = plain_loop(Regression(), kept)
    assert_ends_as(Path("outputs/runs/it"), model)


@pytest.mark.parametrize(
    ("kind", "message"),
    [("detached", "loss has no gradient"), ("text", "`note` is a str"), ("unmoved", "are moved to")],
)
def test_a_mistake_in_a_loss_is_explained(train_here, kind, message):
    with pytest.raises(RuntimeError if kind == "unmoved" else rdzv.RdzvError, match=message):
        train_here(*case(Odd), f"+task.kind={kind}")


def test_a_parameter_outside_the_model_is_named_once(train_here):
    output = train_here(*case(Odd), "+task.kind=outside")
    assert re.findall(r"Warning: (\S+) gets gradients", output) == ["Odd.scale"]


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        (["+optimizer.parameter_groups.a={params:head,thaw_at:500}"], "thaw_at=500 lies beyond"),
        (["schedule._target_=torch.optim.lr_scheduler.PolynomialLR"], "holds the learning rate at 0"),
        (["trainer.monitor=accuracy"], "Did you mean trainer.monitor_mode=max"),
    ],
)
def test_settings_that_would_waste_the_run_give_a_warning(train_here, settings, warning):
    assert train_here(*Job(steps=9, schedule="constant").overrides(), *settings).count(warning) == 1
