"""Samples that cannot be read, that give NaN, or that have no weight."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import rdzv
from tests.in_process.trainers import TrainerNode, case, through_faults, trainer_run
from tests.workload.checker import newest
from tests.workload.ordinary import Regression, assert_ends_as, batches, plain_loop

RUN = Path("outputs/runs/it")


class Damaged(Regression):
    def __init__(self, unreadable=(), missing=(), nan=(), steep=(), nan_in_validation=()):
        self.faults = unreadable, missing, nan, steep, nan_in_validation

    def build_data(self):
        unreadable, missing, nan, steep, nan_in_validation = self.faults
        training, validation = super().build_data()
        training.tensors[0][list(nan), 3] = validation.tensors[0][list(nan_in_validation), 3] = torch.nan
        training.tensors[0][list(steep), 0] = 0
        return Files(training, unreadable, missing), validation

    def data_fingerprint(self):
        return "the same"

    def local_settings(self):
        return ["unreadable"]

    def loss(self, model, batch):
        """At a first input of 0, the loss is finite but its gradient is not."""
        root = (model(batch[0]) * batch[0][:, :1]).abs().sqrt().mean()
        return super().loss(model, batch)[0] + 1e-3 * root, {}


class Files:
    def __init__(self, rows, unreadable, missing):
        self.rows, self.unreadable, self.missing = rows, unreadable, missing

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if index in self.unreadable:
            raise OSError("image file is truncated")
        return None if index in self.missing else self.rows[index]


def plain_model(without):
    *_, model = plain_loop(Damaged(), batches(Regression().build_data()[0], without=without))
    return model


@pytest.mark.slow
def test_each_kind_is_named_once_and_skipped_by_every_node(tmp_path):
    faults = ["+task.unreadable=[141,5]", "+task.missing=[9]", "+task.nan=[77]", "+task.steep=[30]"]
    run = through_faults(
        tmp_path, [*case(Damaged), *faults, "+task.nan_in_validation=[4]", "trainer.skip_bad_samples=6"]
    )
    model = plain_model(without={141, 5, 9, 77, 30})
    assert_ends_as(run.mac.run_folder, model)
    inputs, targets = (torch.cat([each[:4], each[5:]]) for each in Regression().build_data()[1].tensors)
    position = newest(run.mac.run_folder)[0].position
    assert position.validation["loss"] == pytest.approx(Damaged().loss(model, (inputs, targets))[0].item(), abs=1e-9)
    assert len(position.bad_samples) == 6
    for name in ("training sample 141", "training sample 9", "training sample 77", "validation sample 4"):
        assert run.nodes["a"].count(f"Skipping {name} ") == 1
    assert run.nodes["a"].count(
        r"sample 141 \(\d of at most 6\), which cannot be read: OSError: image file is truncated"
    )
    assert not run.nodes["d"].count("Skipping")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("unreadable", "cannot be read: OSError: image .*test_bad_samples.py"), ("nan", "makes the loss .* NaN")],
)
def test_without_the_key_the_error_names_the_sample_and_with_it_the_run_resumes(train_here, fault, reason):
    settings = *case(Damaged), f"+task.{fault}=[141]", "run=it"
    with pytest.raises(rdzv.RdzvError, match=f"^Training sample 141 {reason}.*\nAdd trainer.skip_bad_samples=N"):
        train_here(*settings)
    assert "Resuming from step" in train_here(*settings, "trainer.skip_bad_samples=1")
    assert_ends_as(RUN, plain_model(without={141}))


def test_one_too_many_stops_the_run_though_a_resume_lies_between(train_here):
    first, fifth = (rdzv.Order(150, 32, 8, 0).pieces(step)[0].indices[0] for step in (1, 5))
    settings = *case(Damaged), f"+task.unreadable=[{first},{fifth}]", "trainer.skip_bad_samples=1"
    train_here(*settings, "trainer.steps=2")
    with pytest.raises(rdzv.RdzvError, match=f"sample {fifth} .*\nThat is more than 1 bad sample. Raise"):
        train_here(*settings)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["unreadable", "nan"])
def test_every_node_stops_at_a_sample_that_is_bad_everywhere(tmp_path, monkeypatch, fault):
    with trainer_run(tmp_path, monkeypatch) as run:
        nodes = [TrainerNode(run, name, [*case(Damaged), f"+task.{fault}=[141]"]) for name in "ab"]
        for node in [each.start() for each in nodes]:
            with pytest.raises(rdzv.RdzvError, match=r"^Training sample 141 "):
                node.wait()


@pytest.mark.slow
def test_a_node_whose_own_disk_fails_leaves_and_the_result_is_unchanged(tmp_path, monkeypatch):
    with trainer_run(tmp_path, monkeypatch) as run:
        a, b, c = (TrainerNode(run, name, [*case(Damaged), "trainer.skip_bad_samples=2"]) for name in "abc")
        b.trainer.setup.datasets[0].unreadable = range(150)
        a.start()
        with pytest.raises(rdzv.RdzvError, match="more than 2 bad samples"):
            b.start().wait()
        c.start().wait(), a.wait()
    assert_ends_as(run.mac.run_folder, plain_model(without=()))


class Normalised(Damaged):
    def build_model(self):
        return nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.Linear(12, 1))


def test_batch_norm_does_not_pass_the_blame_on_to_a_samples_neighbours(train_here):
    output = train_here(*case(Normalised), "+task.nan=[77]", "trainer.skip_bad_samples=1", "run=it")
    assert "Skipping training sample 77 " in output
    assert all(each.isfinite().all() for each in newest(RUN)[1].values())


class PartlyLabelled(Damaged):
    """The mean over a single sample without a label is NaN too."""

    def loss(self, model, batch):
        errors = (model(batch[0]) - batch[1]).square()
        return errors[~(batch[1] > 0.5)].mean(), {}


class OneGrey(Regression):
    def build_data(self):
        training, validation = super().build_data()
        return [(x[:3] if index == 77 else x, y) for index, (x, y) in enumerate(training)], validation


@pytest.mark.parametrize(("task", "settings"), [(PartlyLabelled, ["+task.nan=[77]"]), (OneGrey, [])])
def test_only_the_sample_at_fault_is_blamed(train_here, task, settings):
    output = train_here(*case(task), *settings, "trainer.micro_batch=32", "trainer.skip_bad_samples=9")
    assert re.findall(r"Skipping training sample (\d+)", output) == ["77"]


def test_a_dataset_that_fails_for_every_sample_shows_its_own_exception(train_here):
    with pytest.raises(OSError, match="truncated"):
        train_here(*case(Fingerprinted), f"+task.unreadable={list(range(150))}", "trainer.skip_bad_samples=999")


def test_a_model_that_has_diverged_is_not_blamed_on_its_samples(train_here):
    with pytest.raises(rdzv.Diverged, match="at step 2"):
        train_here(*case(Damaged), "optimizer.lr=1e200", "trainer.skip_bad_samples=999")


class Fingerprinted(Damaged):
    data_fingerprint = None


@pytest.mark.slow
def test_the_fingerprint_and_loader_processes_get_past_an_unreadable_sample(train_here):
    settings = "+task.unreadable=[141]", "trainer.skip_bad_samples=1", "trainer.loader_workers=1", "run=it"
    assert train_here(*case(Fingerprinted), *settings).count("Skipping training sample 141 ") == 1
    assert_ends_as(RUN, plain_model(without={141}))


class Masked(Regression):
    def __init__(self, weight=0):
        self.weight = weight

    def batch_weight(self, batch):
        return self.weight


@pytest.mark.parametrize("setting", ["trainer.steps=12", "trainer.steps=2", "parallel=pipeline"])
def test_a_run_in_which_no_batch_has_weight_fails_at_every_start(train_here, setting):
    for _ in range(2):
        with pytest.raises(rdzv.RdzvError, match="No batch had any weight"):
            train_here(*case(Masked), setting)


@pytest.mark.parametrize("weight", ["-1", "nan"])
def test_a_weight_that_counts_nothing_is_named(train_here, weight):
    with pytest.raises(rdzv.RdzvError, match=f"batch_weight gave {weight}"):
        train_here(*case(Masked), f"+task.weight={weight}")
