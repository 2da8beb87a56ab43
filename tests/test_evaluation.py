"""Metrics that are not means, the best checkpoint, early stopping, and evaluations that need gradients."""

import copy
import json
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import rdzv
from rdzv.formats.checkpoint_dir import CheckpointDir, best_of
from rdzv.formats.manifest import Manifest
from tests.in_process.trainers import case, make_trainer, through_faults
from tests.workload.checker import curves, newest
from tests.workload.ordinary import Regression, assert_ends_as, batches, plain_loop
from train import evaluate
from train.hydra_app import run_with_hydra

RUN = Path("outputs/runs/it")


class Scored(Regression):
    def validation_metrics(self):
        import torchmetrics as tm

        pair = tm.MetricCollection([tm.Precision("binary"), tm.Recall("binary")])
        binary = {"f1": tm.F1Score("binary"), "auc": tm.AUROC("binary"), "matrix": tm.ConfusionMatrix("binary")}
        return binary | {"pair": pair, "pearson": tm.PearsonCorrCoef().set_dtype(torch.float64)}

    def loss(self, model, batch):
        outputs, targets = model(batch[0])[:, 0], batch[1][:, 0]
        classes = dict.fromkeys(("f1", "auc", "matrix", "pair"), (outputs.sigmoid(), (targets > 0).long()))
        errors = rdzv.PerSample((outputs - targets).abs())
        return nn.functional.mse_loss(outputs, targets), classes | {"pearson": (outputs, targets), "errors": errors}

    def summarize(self, per_sample):
        return {"val/worst": per_sample["errors"].max(), "hits": per_sample["matrix"].trace()}


def plain_scores(model):
    task = Scored()
    _, given = task.loss(model, task.build_data()[1].tensors)
    scores = {name: metric(*given[name]) for name, metric in task.validation_metrics().items()}
    scores |= {f"pair/{key}": value for key, value in scores.pop("pair").items()} | {
        "worst": given["errors"].rows.max()
    }
    return scores.pop("matrix"), {name: value.item() for name, value in scores.items()}


def assert_scores(run_folder):
    *_, model = plain_loop(Scored(), batches(Scored().build_data()[0]))
    (matrix, expected), found = plain_scores(model), newest(run_folder)[0].position.validation
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-7)
    assert curves(run_folder)["hits"][-1] == (12, matrix.trace())
    assert str(matrix.numpy()).split() == curves(run_folder)["val/matrix"][-1][1].strip("`\n").split()


@pytest.mark.slow
@pytest.mark.xdist_group("transformers")  # torchmetrics imports it
class TestTorchmetrics:
    @pytest.mark.parametrize("micro_batch", [8, 64])  # with 64, one node has no samples
    def test_its_metrics_are_those_of_the_whole_validation_set(self, tmp_path, micro_batch):
        settings = f"trainer.micro_batch={micro_batch}", "trainer.monitor=val/auc", "trainer.monitor_mode=max"
        run = through_faults(tmp_path, [*case(Scored), *settings])
        assert_scores(run.mac.run_folder)
        best = best_of(CheckpointDir(run.mac.run_folder / "checkpoints", pytest.fail).manifests())
        assert best.position.step == max(curves(run.mac.run_folder)["val/auc"], key=lambda point: point[1])[0]

    @pytest.mark.parametrize("mode", ["fsdp", "pipeline"])
    def test_they_work_with_a_sharded_model_and_outside_a_run(self, train_here, monkeypatch, capsys, mode):
        train_here(*case(Scored), f"parallel={mode}", "run=it")
        assert_scores(RUN)
        monkeypatch.setattr(sys, "argv", ["evaluate.py", *case(Scored), "trainer.init_from=it"])
        run_with_hydra(evaluate.main)
        assert f"val/auc {newest(RUN)[0].position.validation['auc']:.4f}" in capsys.readouterr().out


class Peaking(Regression):
    """Its score rises, and then falls."""

    def __init__(self):
        self.peak = plain_models()[3]

    def loss(self, model, batch):
        outputs = model(batch[0])
        return nn.functional.mse_loss(outputs, batch[1]), {"score": -(outputs - self.peak(batch[0])).abs().mean()}


@cache
def plain_models():
    return [copy.deepcopy(model) for model in plain_loop(Regression(), batches(Regression().build_data()[0]))]


PEAKING = ["trainer.eval_every=2", "trainer.monitor=val/score", "trainer.monitor_mode=max"]


@pytest.mark.slow
def test_all_nodes_stop_at_the_same_step_and_keep_the_best_by_any_metric(tmp_path):
    run = through_faults(tmp_path, [*case(Peaking), *PEAKING, "trainer.patience=3", "checkpoint.keep=1"])
    assert_ends_as(run.mac.run_folder, plain_models()[9])
    assert [run.nodes[name].commits[-1].step for name in "de"] == [10, 10]
    best = load_file(rdzv.fetch_weights("it", run.mac.folder / "outputs", best=True))
    torch.testing.assert_close(best, dict(plain_models()[3].state_dict()), rtol=0, atol=1e-9)


@pytest.mark.parametrize("setting", ["parallel=data", "parallel=fsdp", "sync=diloco"])
def test_a_run_that_stopped_early_stays_finished_until_it_gets_more_patience(train_here, setting):
    settings = *case(Peaking), *PEAKING, setting, "run=it"
    train_here(*settings, "trainer.patience=1")
    assert "already" in train_here(*settings, "trainer.patience=1")
    assert_ends_as(RUN, plain_models()[5])
    assert newest(RUN)[0].has_stopped_early
    train_here(*settings, "trainer.patience=2")
    assert_ends_as(RUN, plain_models()[7])


def test_a_monitor_that_no_evaluation_gives_is_named_and_another_may_take_its_place(train_here):
    with pytest.raises(rdzv.RdzvError, match="monitor val/f1, but its evaluation gives val/loss, val/score"):
        train_here(*case(Peaking), *PEAKING, "trainer.monitor=f1", "run=it")
    assert "Resuming from step 2" in train_here(*case(Peaking), *PEAKING, "trainer.steps=8", "run=it")
    train_here(*case(Peaking), *PEAKING, "trainer.monitor=val/loss", "trainer.monitor_mode=min", "run=it")
    assert best_of(CheckpointDir(RUN / "checkpoints", pytest.fail).manifests()).position.step > 8


class Unvalidated(Regression):
    def build_data(self):
        return super().build_data()[0], None


@pytest.mark.parametrize("setting", ["trainer.patience=2", "trainer.monitor=val/f1", "trainer.monitor=train/loss"])
def test_what_cannot_be_monitored_is_refused_at_the_start(setting):
    with pytest.raises(rdzv.RdzvError, match=f"^{setting}: [^\n]*validation[^\n]*$"):
        make_trainer([*case(Unvalidated), setting])


def test_a_manifest_of_format_4_still_opens():
    text = (Path(__file__).parent / "formats/4/manifest.json").read_text()
    position = (manifest := Manifest.from_text(text)).position
    assert (position.monitor.metric, position.monitor.mode, position.evaluations_since_best) == ("score", "max", 2)
    assert position.bad_samples == ("training sample 141",)
    assert json.loads(manifest.to_text())["format_version"] == 4


class Slope(Regression):
    def loss(self, model, batch):
        inputs = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return (slope - 1).square().mean(), {}

    def report(self, model):
        inputs = torch.ones(8, dtype=torch.float64, requires_grad=True)
        model(inputs).backward()
        return {"saliency": inputs.grad.norm()}


@pytest.mark.slow
def test_a_task_that_differentiates_its_model_is_evaluated_and_reports(tmp_path):
    run, (training, validation) = through_faults(tmp_path, case(Slope)), Slope().build_data()
    *_, model = plain_loop(Slope(), batches(training))
    assert_ends_as(run.mac.run_folder, model)
    expected = Slope().loss(model, validation.tensors)[0].item()
    assert newest(run.mac.run_folder)[0].position.validation["loss"] == pytest.approx(expected, abs=1e-9)
    assert curves(run.mac.run_folder)["saliency"][-1][1] == pytest.approx(Slope().report(model)["saliency"].item())
