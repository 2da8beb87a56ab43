"""Each node's own micro-batch size, `auto`, running out of memory, and batches of a single sample."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import default_collate

import rdzv
from rdzv.data.pieces import joined, own_pieces
from rdzv.sync.speed.balance import Pace, Share
from tests.in_process.links import this_node
from tests.in_process.trainers import case, make_trainer, through_faults
from tests.workload.checker import newest
from tests.workload.ordinary import Regression, assert_ends_as, batches, plain_loop, table


def plain_model(task):
    *_, model = plain_loop(task, batches(task.build_data()[0]))
    return model


@given(st.integers(1, 300), st.lists(st.tuples(st.integers(1, 40), st.floats(0.1, 9)), min_size=1), st.booleans())
def test_workers_of_any_sizes_take_each_sample_once_with_its_seed(samples, workers, has_lengths):
    order = rdzv.Order(
        samples, samples, 1, 0, lengths=[index * 7 % 11 for index in range(samples)] if has_lengths else None
    )
    batch, paces, taken = joined(order.pieces(1)), tuple(Pace(pace) for _, pace in workers), []
    for rank, (size, _) in enumerate(workers):
        for piece in own_pieces(order.pieces(1), Share(rank, paces, by_samples=True), size, order.lengths)[1]:
            assert min(2, size, samples) <= len(piece) <= (3 if size == 2 else size)
            taken += zip(piece.positions, piece.indices, strict=True)
    assert sorted(taken) == list(zip(batch.positions, batch.indices, strict=True))


def test_shares_follow_speed_more_finely_than_any_workers_micro_batch():
    batch, paces = rdzv.Order(64, 64, 1, 0).pieces(1), (Pace(7), Pace(1))
    slow, fast = (own_pieces(batch, Share(rank, paces, True), size)[1] for rank, size in enumerate((16, 48)))
    assert [len(piece) for piece in slow + fast] == [8, 28, 28]


class Watched(Regression):
    """Notes each node's sizes. A node runs out of memory above `room`, from its `calls`th pass on."""

    def __init__(self, room=999, calls=0):
        self.room, self.calls, self.sizes = room, calls, []

    def local_settings(self):
        return ["room", "calls"]

    def loss(self, model, batch):
        self.calls -= 1
        if len(batch[0]) > self.room and self.calls < 0:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if this_node.get(None):
            self.sizes.append(len(batch[0]))
        return super().loss(model, batch)


def sizes_of(run, name):
    return run.nodes[name].trainer.task.task.sizes


@pytest.mark.slow
def test_nodes_with_micro_batches_of_4_and_12_end_as_a_plain_loop_does(tmp_path):
    run = through_faults(tmp_path, [*case(Watched), "trainer.micro_batch=4"], second=["trainer.micro_batch=12"])
    assert_ends_as(run.mac.run_folder, plain_model(Regression()))
    assert max(sizes_of(run, "a") + sizes_of(run, "d")) == 4
    assert 4 < max(sizes_of(run, "b") + sizes_of(run, "c") + sizes_of(run, "e")) <= 12


@pytest.mark.slow
def test_a_node_that_runs_out_of_memory_halves_its_micro_batch_and_all_repeat_the_step(tmp_path):
    run = through_faults(tmp_path, case(Watched), second=["+task.room=3", "+task.calls=1"])
    assert_ends_as(run.mac.run_folder, plain_model(Regression()))
    assert run.nodes["b"].count("Out of memory with micro-batches of 8. This worker goes on with 4") == 1
    assert run.nodes["b"].count("goes on with 2") == 1
    assert not run.nodes["a"].count("Out of memory")


@pytest.mark.slow
def test_auto_finds_the_largest_size_that_fits(tmp_path):
    run = through_faults(tmp_path, [*case(Watched), "trainer.micro_batch=auto"], second=["+task.room=11"])
    assert_ends_as(run.mac.run_folder, plain_model(Regression()))
    assert [run.nodes[name].trainer.setup.loader.micro_batch for name in "ab"] == [32, 11]
    assert not run.nodes["b"].count("Out of memory")


class Functional(Regression):
    def loss(self, model, batch):
        return torch.func.grad(lambda inputs: model(inputs).sum())(batch[0]).square().mean(), {}


def test_on_a_cpu_auto_stops_where_the_hosts_memory_runs_low(train_here, monkeypatch):
    free = [1e9]
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free[0]))

    def greedy(task, model, batch, loss=Functional.loss):
        free[0] = 1e9 - 5.5e7 * len(batch[0])
        return loss(task, model, batch)

    monkeypatch.setattr(Functional, "loss", greedy)
    assert "up to 12 samples fit" in train_here(*case(Functional), "trainer.micro_batch=auto", "trainer.steps=1")


def test_auto_tries_the_longest_samples():
    loader = rdzv.Loader(range(9), rdzv.Order(9, 2, 2, 0, lengths=[1, 1, 9, 1, 8, 1, 1, 1, 1]))
    assert loader.any_batch(2).tolist() == [2, 4]


def test_a_sharded_model_names_a_micro_batch_with_which_the_run_resumes(train_here):
    settings = *case(Watched), "+task.room=5", "+task.calls=20", "parallel=fsdp", "run=it"
    with pytest.raises(rdzv.RdzvError, match=r"(?s)Out of memory.*Try trainer\.micro_batch=4 on every node"):
        train_here(*settings)
    train_here(*settings, "trainer.micro_batch=4")
    assert_ends_as(Path("outputs/runs/it"), plain_model(Regression()))


def test_when_one_sample_does_not_fit_the_error_says_so(train_here):
    with pytest.raises(rdzv.RdzvError, match="A smaller batch cannot help"):
        train_here(*case(Watched), "+task.room=0")


@pytest.mark.parametrize("setting", ["trainer.micro_batch=auto", "trainer.skip_bad_samples=1"])
def test_a_sharded_model_refuses_what_needs_workers_to_differ(setting):
    with pytest.raises(rdzv.RdzvError, match=f"^{setting}: it works with parallel=data only[^\n]*$"):
        make_trainer([*case(Regression), "parallel=fsdp", setting])


class Lone(Regression):
    def build_data(self):
        return table(65, seed=1), table(9, seed=2)


class Normalised(Lone):
    def build_model(self):
        return nn.Sequential(nn.Linear(8, 12, bias=False), nn.BatchNorm1d(12), nn.Linear(12, 1))


class Squeezing(Lone):
    def loss(self, model, batch):
        return nn.functional.binary_cross_entropy_with_logits(model(batch[0]).squeeze(), batch[1][:, 0].abs()), {}


def paired(dataset):
    order = rdzv.Order(65, 32, 32, seed=0)
    for step in range(1, 13):
        indices = order.pieces(step)[0].indices
        yield default_collate(
            [dataset[index] for index in (indices if indices[1:] else [*indices, (indices[0] + 1) % 65])]
        )


@pytest.mark.slow
@pytest.mark.parametrize("task", [Normalised, Squeezing])
def test_a_model_that_refuses_an_epochs_lone_last_sample_gets_it_with_another(tmp_path, task):
    run = through_faults(tmp_path, [*case(task), "trainer.micro_batch=32"])
    *_, model = plain_loop(task(), paired(task().build_data()[0]))
    weights = newest(run.mac.run_folder)[1]
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(weights[name], parameter.detach(), rtol=0, atol=1e-9)


def test_a_sharded_model_gets_that_pair_too(train_here):
    train_here(*case(Normalised), "trainer.micro_batch=32", "parallel=fsdp", "run=it")
    *_, model = plain_loop(Normalised(), paired(Normalised().build_data()[0]))
    assert_ends_as(Path("outputs/runs/it"), model)


def test_any_other_model_keeps_the_lone_sample_alone(train_here):
    train_here(*case(Lone), "run=it")
    assert_ends_as(Path("outputs/runs/it"), plain_model(Lone()))


def test_batch_norm_with_a_micro_batch_of_one_is_refused_at_the_start(train_here):
    with pytest.raises(rdzv.RdzvError, match=r"trainer\.micro_batch=1: this model refuses a single sample"):
        train_here(*case(Normalised), "trainer.micro_batch=1")
