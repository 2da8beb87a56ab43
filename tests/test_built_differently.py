"""A model that one script builds differently in each process trains, or the error names the cause."""

import os
import subprocess
import sys
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import rdzv
from rdzv.worker.outlining import outline
from rdzv.worker.run_identity import identify
from tests.harness.lab import MAIN, ROOT
from tests.in_process.links import this_node
from tests.in_process.trainers import case, through_faults
from tests.workload.checker import newest
from tests.workload.ordinary import Regression, assert_ends_as, batches, plain_loop

WORDS = ["ant", "bee", "cat"]


def in_order(is_second):
    return WORDS[::-1] if is_second else WORDS


def holding(**attributes):
    model = nn.Linear(2, 2)
    vars(model).update(attributes)
    return model


def with_table(table):
    model = nn.Linear(2, 2)
    model.register_buffer("table", table, persistent=False)
    return model


def identity_of(model, task=None):
    return identify(rdzv.Settings(steps=1), "it", model, outline(model, [task]))


KINDS = {
    "order": (
        lambda second: nn.ModuleDict({word: nn.Linear(2, 2) for word in in_order(second)}),
        "order of the model's parameters: cat.weight here, ant.weight there. If it comes from a set",
    ),
    "names": (lambda _: nn.ModuleDict({f"head_{uuid.uuid4()}": nn.Linear(2, 2)}), "Leave id(), hash() and uuid out"),
    "sizes": (lambda second: nn.Linear(2, 3 + second), "weight: (4, 2) float32 here, (3, 2) float32 there"),
    "one more": (lambda second: nn.Linear(2, 2, bias=second), "has the parameter bias only here"),
    "buffer": (lambda _: with_table(torch.randn(300, 40)), "model.table (300, 40) has other values"),
    "attribute": (lambda _: holding(order=torch.randperm(64)), "model.order (64,) has other values"),
    "array": (lambda _: holding(mask=np.random.rand(9, 9) > 0.5), "model.mask (9, 9) has other values"),
    "labels": (lambda second: holding(labels=in_order(second)), "model.labels has the same entries in another order"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_another_node_and_a_resume_are_told_what_differs(kind):
    build, message = KINDS[kind]
    torch.manual_seed(0), np.random.seed(0)
    first, second = identity_of(build(False)), identity_of(build(True))
    assert message in "\n".join(second.differences(first))
    assert second.differences_from_stored(first) == second.differences(first)


def test_a_tasks_vocabulary_counts_and_the_hash_seeds_are_named(monkeypatch):
    found = []
    for seed in (1, 0):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        task = SimpleNamespace(ids={word: number for number, word in enumerate(in_order(seed))})
        found.append(identity_of(nn.Linear(2, 2), task))
    vocabulary, seeds = found[0].differences(found[1])
    assert "ids has the same entries in another order" in vocabulary
    assert "PYTHONHASHSEED is 1 here and 0 there" in seeds


def test_nodes_must_freeze_alike_but_a_resume_may_freeze_more_or_change_a_constant_with_the_code():
    first, second = identity_of(nn.Linear(2, 2)), identity_of(nn.Linear(2, 2).requires_grad_(False))
    assert "bias is frozen only here" in second.differences(first)[0]
    assert second.differences_from_stored(first) == []
    first, second = (identity_of(with_table(torch.full([3], value))) for value in (1.0, 2.0))
    assert second.differences_from_stored(first.model_copy(update={"code": {"rdzv": "other"}})) == []
    assert second.differences_from_stored(first.model_copy(update={"outline": ""})) == []


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda second: with_table(torch.arange(9999.0).sin().to(torch.bfloat16 if second else torch.float64)),
        lambda second: with_table(torch.full((9, 9), torch.finfo(torch.half if second else torch.float).min).triu()),
        lambda second: with_table(torch.randn(4 + second)),
        lambda second: holding(files=[f"/home/{second}/{word}" for word in in_order(second)]),
        lambda _: nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), nn.utils.spectral_norm(nn.Linear(4, 4))),
        lambda _: nn.LSTM(2, 2),
    ],
    ids=["precision", "mask", "grown cache", "local files", "computed weights", "unseeded first weights"],
)
def test_what_may_differ_between_nodes_is_not_refused(build):
    assert identity_of(build(True)).differences(identity_of(build(False))) == []


class FromSets(Regression):
    def build_model(self):
        return nn.Sequential(*(nn.ModuleDict({word: nn.Linear(8, 1)}) for word in {*map(str, range(20))}))

    def loss(self, model, batch):
        return sum(layer(batch[0]).square().mean() for each in model for layer in each.values()), {}


@pytest.mark.slow
def test_plain_python_resumes_a_model_that_is_made_from_a_set(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    variables["PYTHONPATH"] += os.pathsep + str(ROOT)
    for script, steps in ([MAIN], 1), (["-m", "train.main"], 2):
        command = [sys.executable, *script, *case(FromSets), "run=it", f"trainer.steps={steps}"]
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert "Resuming from step 1" in done.stderr


class Restless(nn.Module):
    """Its buffers come, go and change their type. None of them shapes the result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("a_cache", None)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("for_evaluation", None)

    def forward(self, inputs):
        if self.a_cache is None:
            self.a_cache = inputs.detach().mean(0)
            self.register_buffer("undeclared", torch.ones(3))
        self.count = self.count * 0 + 0.5
        self.for_evaluation = None if self.training else torch.ones(2)
        return inputs


class WithRestlessBuffers(Regression):
    def build_model(self):
        return nn.Sequential(Restless(), *super().build_model(), nn.BatchNorm1d(1))


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch", [8, 32], ids=["both work", "one has no share"])
def test_buffers_that_come_and_go_are_the_same_on_every_node_after_each_step(tmp_path, monkeypatch, micro_batch):
    seen, commit = {}, rdzv.Step.commit

    def commit_and_look(step, *arguments):
        if is_good := commit(step, *arguments):
            model = this_node.get().trainer.strategy.whole_model
            buffers = {name: each.tolist() for name, each in model.named_buffers()}
            seen.setdefault((step.number, step.is_evaluation), []).append(buffers)
        return is_good

    monkeypatch.setattr(rdzv.Step, "commit", commit_and_look)
    run = through_faults(tmp_path, [*case(WithRestlessBuffers), f"trainer.micro_batch={micro_batch}"])
    assert len(seen) == 15
    assert [place for place, (first, second) in seen.items() if first != second] == []
    assert newest(run.mac.run_folder)[1]["0.a_cache"].tolist() == seen[1, False][0]["0.a_cache"]


class Unsteady(Regression):
    """Its group is made from a set, it has an expanded buffer, a metric may be None, and its report fails."""

    def build_model(self):
        model = super().build_model()
        model.register_buffer("positions", torch.arange(8).expand(4, -1))
        return model

    def parameter_groups(self, model):
        return [{"params": list(set(model.parameters()))}]

    def loss(self, model, batch):
        return super().loss(model, batch)[0], {"rare": 1.0 if batch[1][0] > 0 else None}

    def report(self, model):
        raise KeyError("typo")


@pytest.mark.slow
def test_an_unsteady_task_ends_as_a_plain_loop_does(tmp_path):
    run, task = through_faults(tmp_path, case(Unsteady)), Unsteady()
    *_, model = plain_loop(task, batches(task.build_data()[0]))
    assert_ends_as(run.mac.run_folder, model)
    assert run.nodes["d"].count("report failed") == 2


class Projecting(Regression):
    def __init__(self):
        self.projection = np.random.default_rng().normal(size=(8, 8))


def test_a_resume_names_what_was_drawn_without_a_seed(train_here):
    train_here(*case(Projecting), "trainer.steps=1")
    with pytest.raises(rdzv.RdzvError, match=r"Projecting.projection \(8, 8\) has other values"):
        train_here(*case(Projecting))
