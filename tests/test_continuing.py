"""`trainer.continue_from`, and finding a run's checkpoint where it is."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
import schedulefree
import torch
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import rdzv
from rdzv.base.errors import Unreachable
from tests.in_process.hub import ThreadHub
from tests.in_process.trainers import TrainerNode, case, through_faults, trainer_run
from tests.workload.checker import newest
from tests.workload.optimizing import RUN, Deep, OtherData, adamw, plain_steps, using
from tests.workload.ordinary import Regression, assert_ends_as, first_model

OLD = [*case(Deep), "run=old", "trainer.steps=5"]


class InSinglePrecision(OtherData):
    def loss(self, model, batch):
        return super().loss(model, [each.float() for each in batch])


class Adapted(Deep):
    def build_model(self):
        model = super().build_model()
        model[0].requires_grad_(False)
        return model

    def reloaded_weights(self, model):
        return ["0.weight", "0.bias"]


NEW = [*case(OtherData), "run=it", "trainer.continue_from=old", "optimizer.lr=0.01", "++optimizer.weight_decay=0.2"]


@pytest.fixture(autouse=True)
def no_other_coordinator(monkeypatch):
    def find_hub(endpoint=None):
        raise Unreachable("No coordinator answers.")

    monkeypatch.setattr("rdzv.worker.checkpoints.earlier_run.find_hub", find_hub)
    monkeypatch.setattr("rdzv.client.weights.find_hub", find_hub)
    monkeypatch.setattr("train.parallel.capacity.TIMING_SECONDS", 0)


def plain_continuation(task=None, make_optimizer=adamw):
    """Gives the model and its average over both runs."""
    model = first_model(task := task or Deep())
    optimizer, average = (
        make_optimizer(model.parameters()),
        AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7)),
    )
    for _ in plain_steps(task, model, optimizer, steps=5):
        average.update_parameters(model)
    optimizer.param_groups[0].update(lr=0.01, weight_decay=0.2)
    for _ in plain_steps(OtherData(), model, optimizer):
        average.update_parameters(model)
    return model, average.module


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_run_continues_from_the_coordinator_through_faults_and_leaves_the_old_one_alone(train_here, tmp_path):
    train_here(*OLD, "trainer.ema=0.7", "output_dir=mac/outputs")
    before = contents(old := Path("mac/outputs/runs/old"))
    run = through_faults(tmp_path, [*NEW, "trainer.ema=0.7"])
    assert_ends_as(run.mac.run_folder, plain_continuation()[1])
    assert contents(old) == before
    assert sum(node.count("Continuing from step 5 of run old") for node in run.nodes.values()) == 1


@pytest.mark.slow
def test_one_node_may_have_the_old_run_and_a_newcomer_needs_it_no_more(train_here, tmp_path, monkeypatch):
    train_here(*OLD, "output_dir=b/outputs")
    with trainer_run(tmp_path, monkeypatch) as run:
        a, b, c = (TrainerNode(run, name, NEW) for name in "abc")
        b.at("before step 3", b.die)
        a.start(), b.start().wait("killed")
        shutil.rmtree("b/outputs/runs/old")
        b.etcd.expire_leases()
        c.start().wait(), a.wait()
    assert_ends_as(run.mac.run_folder, plain_continuation()[0])


@pytest.mark.parametrize("mode", ["data", "fsdp"])
def test_the_old_run_may_go_on_and_its_average_is_not_what_trains(train_here, mode):
    train_here(*OLD, "trainer.ema=0.7")
    train_here(*NEW, f"parallel={mode}", "trainer.steps=4")
    train_here(*OLD, "trainer.ema=0.7", "trainer.steps=6")
    assert "Continuing" not in train_here(*NEW, f"parallel={mode}")
    assert_ends_as(RUN, plain_continuation()[0])


def test_a_base_that_is_not_stored_is_taken_as_loaded_and_must_be_the_same(train_here):
    train_here(*OLD, f"task._target_={__name__}.Adapted")
    with pytest.raises(rdzv.RdzvError, match=r"Cannot continue from run old\..* other pretrained weights"):
        train_here(*NEW, "seed=1")
    train_here(*NEW, "+optimizer.parameter_groups.base={params:'0',thaw_at:99}")
    assert_ends_as(RUN, plain_continuation(Adapted())[0])


def test_a_schedule_free_optimizer_keeps_the_counts_that_it_has_among_its_options(train_here):
    free, made = using("optimizer", "schedulefree.AdamWScheduleFree"), []

    def make_optimizer(parameters):
        made.append(schedulefree.AdamWScheduleFree(parameters, lr=0.002))
        made[0].train()
        return made[0]

    train_here(*OLD, *free)
    train_here(*free, *NEW)
    model, _ = plain_continuation(make_optimizer=make_optimizer)
    made[0].eval()
    assert_ends_as(RUN, model)


def test_the_precision_may_change(train_here):
    train_here(*OLD)
    train_here(*NEW, "trainer.precision=fp32", f"task._target_={__name__}.InSinglePrecision")
    torch.testing.assert_close(newest(RUN)[1], dict(plain_continuation()[0].float().state_dict()))


def test_what_cannot_be_continued_is_refused(train_here):
    train_here(*OLD)
    for overrides, message in [
        (["optimizer=sgd"], r"(?s)optimizer\._target_: torch.optim.SGD here.*trainer\.init_from"),
        (["run=old"], "cannot continue from itself"),
        (["trainer.init_from=old"], "Leave trainer.init_from out"),
        (["trainer.continue_from=old.safetensors"], "a file has no optimizer state"),
        (["trainer.continue_from=odl"], "Cannot continue from run odl: it has no checkpoint in outputs"),
        ([f"task._target_={Regression.__module__}.Regression"], "run old. The saved state does not fit this model"),
    ]:
        with pytest.raises(rdzv.RdzvError, match=message):
            train_here(*NEW, *overrides)
    assert not list(RUN.glob("checkpoints/step-*"))


def test_a_checkpoint_that_this_disk_no_longer_has_comes_from_the_coordinator(train_here, tmp_path, monkeypatch):
    monkeypatch.setenv("RDZV_HOME", str(tmp_path / "home"))
    train_here(*OLD)
    shutil.copytree("outputs", "mac")
    shutil.rmtree("outputs/runs/old/checkpoints/step-00000004-evaluated")
    with pytest.raises(rdzv.RdzvError, match=r"no checkpoint of step 4\..* No coordinator answers"):
        rdzv.fetch_weights("old", step=4)
    with closing(ThreadHub(tmp_path / "mac")) as hub:
        monkeypatch.setattr("rdzv.client.weights.find_hub", lambda _: hub.new_route().client)
        fetched = load_file(rdzv.fetch_weights("old", step=4))
        with pytest.raises(rdzv.RdzvError, match=r"no checkpoint of step 3\. It has those of these steps: 4, 5"):
            rdzv.fetch_weights("old", step=3)
    torch.testing.assert_close(fetched, load_file(rdzv.fetch_weights("old", "mac", step=4)))
