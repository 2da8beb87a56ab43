"""Sparse gradients, against plain loops."""

import pytest
import torch

import rdzv
from tests.in_process.trainers import case, make_trainer, through_faults
from tests.workload.checker import newest
from tests.workload.optimizing import RUN, Lookups, adamw, plain_steps, using, values
from tests.workload.ordinary import assert_ends_as, first_model

SPARSE_ADAM = using("optimizer", "torch.optim.SparseAdam")


class OnlyATable(Lookups):
    def build_model(self):
        return super().build_model()[0]


@pytest.mark.slow
def test_sparse_adam_for_a_table_and_adamw_for_the_rest_through_faults(tmp_path):
    folder = through_faults(tmp_path, [*case(Lookups), "optimizer=adamw_sparse"]).mac.run_folder
    model = first_model(task := Lookups())
    optimizers = torch.optim.SparseAdam(model[0].parameters(), lr=0.002), adamw(model[1].parameters())
    norms = [norm for _, norm in plain_steps(task, model, *optimizers)]
    assert max(norms) > 1, "nothing was clipped"
    assert_ends_as(folder, model)
    assert values(folder, "train/grad_norm") == pytest.approx(norms)


@pytest.mark.slow
def test_sparse_rows_travel_exactly_even_where_the_rest_is_compressed(tmp_path):
    """One of the two workers has no sample."""
    run = through_faults(tmp_path, [*case(OnlyATable), *SPARSE_ADAM, "sync=half", "trainer.micro_batch=32"])
    model = first_model(task := OnlyATable())
    list(plain_steps(task, model, torch.optim.SparseAdam(model.parameters(), lr=0.002)))
    assert_ends_as(run.mac.run_folder, model)


@pytest.mark.slow
def test_under_diloco_each_worker_trains_its_own_rows(tmp_path):
    run = through_faults(tmp_path, [*case(OnlyATable), *SPARSE_ADAM, "sync=diloco", "sync.warmup_steps=1"])
    moved = (newest(run.mac.run_folder)[1]["weight"] != first_model(OnlyATable()).weight).any(1)
    assert not moved[0]
    assert moved.sum() > 70


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("name", "options", "mode"),
    [("SparseAdam", {}, "data"), ("Adagrad", {}, "data"), ("SGD", {"momentum": 0.9}, "pipeline")],
)
def test_an_optimizer_ends_as_it_does_with_sparse_gradients(train_here, name, options, mode):
    kind = OnlyATable if name == "SparseAdam" else Lookups
    train_here(*case(kind), *using("optimizer", f"torch.optim.{name}", **options), f"parallel={mode}", "run=it")
    model = first_model(task := kind())
    list(plain_steps(task, model, getattr(torch.optim, name)(model.parameters(), lr=0.002, **options)))
    assert_ends_as(RUN, model)


def test_an_optimizer_that_refuses_sparse_gradients_gets_dense_ones(train_here):
    train_here(*case(Lookups), "run=it")
    model = first_model(task := Lookups())
    model[0].sparse = False
    list(plain_steps(task, model, adamw(model.parameters())))
    assert_ends_as(RUN, model)


def test_sparse_adam_is_refused_for_a_dense_layer_and_for_a_sharded_model(train_here):
    with pytest.raises(rdzv.RdzvError, match=r"1\.weight is dense.* optimizer=adamw_sparse"):
        train_here(*case(Lookups), *SPARSE_ADAM)
    with pytest.raises(rdzv.RdzvError, match="needs sparse gradients"):
        make_trainer([*case(Lookups), "optimizer=adamw_sparse", "parallel=fsdp"])
