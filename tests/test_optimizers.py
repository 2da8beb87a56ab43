"""Parameter groups, thawing, Muon, and evaluation weights, against plain loops."""

import copy
from pathlib import Path

import pytest
import schedulefree
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import rdzv
from rdzv.worker.checkpoints.state import State
from tests.harness.lab import ROOT
from tests.in_process.trainers import case, make_trainer, through_faults
from tests.workload.checker import newest
from tests.workload.optimizing import RUN, Deep, adamw, plain_steps, using, validation_loss, values
from tests.workload.ordinary import assert_ends_as, first_model
from train.optimizers.evaluation_weights import MovingAverage
from train.optimizers.muon import Muon, hidden_matrices
from train.tasks.gpt import GPT

SMALL = [*case(Deep), "run=it"]
FREE = using("optimizer", "schedulefree.AdamWScheduleFree", lr=0.01)
EMA_AND_GROUPS = [
    "trainer.ema=0.7",
    "+optimizer.parameter_groups.first={params:'0',lr:0.01,thaw_at:6}",
    "+optimizer.parameter_groups.biases={params:'*.bias',weight_decay:0}",
]


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("train.parallel.capacity.TIMING_SECONDS", 0)


def plain_ema_and_groups(clip_norm=1.0):
    """Gives the averaged model, its validation losses, and the gradients' norms."""
    model = first_model(task := Deep())
    optimizer = adamw(
        {"params": [each], "lr": 0.01 if name[0] == "0" else 0.002, "weight_decay": 0 if "bias" in name else 0.01}
        for name, each in model.named_parameters()
    )
    average, losses, norms = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7)), [], []
    model[0].requires_grad_(False)
    for step, norm in plain_steps(task, model, optimizer, clip_norm=clip_norm):
        average.update_parameters(model)
        model[0].requires_grad_(step + 1 >= 6)
        norms.append(norm)
        losses += [validation_loss(task, average)] if step % 4 == 0 else []
    return average.module, losses, norms


def plain_schedule_free():
    model = first_model(task := Deep())
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.01)
    optimizer.train()
    list(plain_steps(task, model, optimizer))
    optimizer.eval()
    return model


def plain_muon():
    model = first_model(task := Deep())
    hidden = [model[0].weight, model[2].weight]
    muon = torch.optim.Muon(hidden, lr=0.002, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    list(plain_steps(task, model, muon, adamw([model[0].bias, model[2].bias, *model[4].parameters()])))
    return model


@pytest.mark.slow
def test_ema_groups_and_a_thaw_whose_step_is_repeated_through_faults(tmp_path):
    folder = through_faults(tmp_path, [*SMALL, *EMA_AND_GROUPS], kill_at=6, stop_at=9).mac.run_folder
    average, losses, norms = plain_ema_and_groups()
    assert_ends_as(folder, average)
    assert values(folder, "val/loss") == pytest.approx(losses)
    assert values(folder, "train/grad_norm") == pytest.approx(norms)
    assert values(folder, "train/lr/biases+first") == pytest.approx([0.01] * 12)
    assert values(folder, "train/lr/biases") == values(folder, "train/lr") == pytest.approx([0.002] * 12)


@pytest.mark.slow
def test_a_schedule_free_optimizer_evaluates_and_exports_its_own_weights_through_faults(tmp_path):
    folder, model = through_faults(tmp_path, [*SMALL, *FREE]).mac.run_folder, plain_schedule_free()
    assert_ends_as(folder, model)
    assert values(folder, "val/loss")[-1] == pytest.approx(validation_loss(Deep(), model))


def test_saves_and_evaluations_change_no_bit_of_a_schedule_free_run(train_here):
    train_here(*SMALL, *FREE, "trainer.eval_every=1", "checkpoint.every_seconds=0")
    train_here(*SMALL, *FREE, "trainer.eval_every=12", "run=calm")
    torch.testing.assert_close(newest(RUN)[1], load_file(rdzv.fetch_weights("calm")), rtol=0, atol=0)


@pytest.mark.slow
def test_muon_through_faults(tmp_path):
    assert_ends_as(through_faults(tmp_path, [*SMALL, "optimizer=muon"]).mac.run_folder, plain_muon())


def test_muon_leaves_embeddings_and_the_head_to_adamw():
    model = GPT(1, 8, 1, 4, dropout=0)
    taken = hidden_matrices(model)
    assert taken == {each for each in model.blocks.parameters() if each.dim() == 2}


def test_muon_takes_a_channels_last_kernel_as_a_matrix():
    model = nn.Sequential(nn.Conv2d(2, 5, 3), nn.Conv2d(5, 1, 1)).to(memory_format=torch.channels_last)
    matrix = nn.Parameter(model[0].weight.detach().flatten(1).clone())
    ours = Muon(model.parameters(), model)
    theirs = torch.optim.Muon([matrix], lr=0.002, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
    for _ in range(2):
        model(torch.randn(3, 2, 4, 4)).sum().backward()
        matrix.grad = model[0].weight.grad.flatten(1).clone()
        ours.step(), theirs.step()
    torch.testing.assert_close(model[0].weight.flatten(1), matrix, rtol=0, atol=0)


def test_a_sharded_model_averages_thaws_and_logs_its_norm_without_clipping(train_here):
    overrides = [*SMALL, *EMA_AND_GROUPS, "parallel=fsdp", "trainer.clip_norm=null"]
    train_here(*overrides, "trainer.steps=4")
    train_here(*overrides)
    average, losses, norms = plain_ema_and_groups(clip_norm=None)
    assert_ends_as(RUN, average)
    assert values(RUN, "val/loss") == pytest.approx(losses)
    assert values(RUN, "train/grad_norm") == pytest.approx(norms)


def test_a_schedule_free_run_goes_from_one_mode_to_the_next(train_here):
    for steps, mode in enumerate(["data", "fsdp"], 1):
        train_here(*SMALL, *FREE, f"parallel={mode}", f"trainer.steps={6 * steps}")
    assert_ends_as(RUN, plain_schedule_free())


@pytest.mark.slow
def test_two_workers_share_an_average_and_a_thaw_as_shards_and_as_stages(lab):
    """The first stage has nothing to train until the thaw. An Adam that is not fused counts its steps on the host."""
    pc = lab.machine("pc")
    command = (
        pc.launcher,
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc_per_node=2",
        ROOT / "tests/workload/modes.py",
    )
    pc.start(*command, *SMALL, *EMA_AND_GROUPS, "+optimizer.foreach=false").wait()
    average, _, norms = plain_ema_and_groups()
    assert_ends_as(pc.run_folder("it"), average)
    assert values(pc.run_folder("it"), "train/grad_norm") == pytest.approx(norms)


def test_a_layer_thaws_under_diloco(train_here):
    overrides = [*SMALL, *EMA_AND_GROUPS[1:], "sync=diloco", "sync.warmup_steps=1", "sync.every=2"]
    train_here(*overrides, "trainer.steps=5")
    first = first_model(Deep())[0].weight
    assert torch.equal(newest(RUN)[1]["0.weight"], first)
    train_here(*overrides)
    assert not torch.allclose(newest(RUN)[1]["0.weight"], first)


def test_an_average_leaves_frozen_weights_and_buffers_alone_and_keeps_ties_and_small_steps():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Linear(2, 2))
    model[3].weight = model.bfloat16()[2].weight
    average = MovingAverage(model, 0.999)
    for value in (1, 2):
        with average.updating():
            model[2].weight.data.fill_(value)
    before = copy.deepcopy(model.state_dict())
    tensors = State({"model": model, "rdzv.evaluation_weights": average}).capture().tensors
    assert {path.split("/")[1] for path in tensors if not path.startswith("model/")} == {
        f"{layer}.{name}" for layer in (1, 2, 3) for name in ("weight", "bias")
    }
    assert tensors["model/2.weight"][0, 0] == tensors["model/3.weight"][0, 0] == pytest.approx(1.001)
    with pytest.raises(KeyError), average.in_model():
        raise KeyError
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_ema_names_another_run_and_warns_when_it_is_too_slow(train_here):
    assert "Warning" not in train_here(*case(Deep), "trainer.steps=1")
    assert "step 1 still make up 100% of the average" in train_here(*case(Deep), "trainer.steps=1", "trainer.ema=0.9")
    assert len(list(Path("outputs/runs").iterdir())) == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (using("optimizer", "torch.optim.LBFGS"), "need a closure, such as LBFGS, are not supported"),
        ([*using("optimizer", "torch.optim.LBFGS"), "parallel=fsdp"], "need a closure"),
        (["trainer.ema=0.5", "sync=diloco"], "trainer.ema=0.5: with sync=diloco"),
        (["trainer.ema=0.5", "sync=stream"], "trainer.ema=0.5: with sync=stream"),
        ([*FREE, "sync=diloco"], "ScheduleFree: with sync=diloco"),
        ([*FREE, "trainer.ema=0.5"], "averages the weights itself"),
        (["optimizer=muon", "parallel=fsdp"], "Muon needs each matrix whole"),
        (["+optimizer.parameter_groups.a={params:head}"], "a.params=head: none of .* like 0.weight"),
        (["+optimizer.parameter_groups.a={params:'0',rate:1}"], "a.rate=1: a group's options are"),
        (["optimizer=muon", "+optimizer.parameter_groups.a={params:'0',use_muon:no}"], "must be true or false"),
        (["+optimizer.parameter_groups.a={params:'0',betas:0.5}"], "betas=0.5: it must be a list"),
        (["+optimizer.parameter_groups.a={params:'0',eps:abc}"], "eps=abc: it must be a number"),
        (["+optimizer.parameter_groups.a={params:[]}"], "it must hold named groups"),
        (["+optimizer.parameter_groups.a={lr:1}"], "it must hold named groups"),
        (["+optimizer.parameter_groups.a={params:'*',thaw_at:2}"], "step 1 has nothing to train"),
        (["+optimizer.parameter_groups={a:{params:'0',lr:1},b:{params:'*.bias',lr:2}}"], "a and b, which differ in lr"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line_at_the_start(tmp_path, overrides, message):
    with pytest.raises(rdzv.RdzvError, match=message) as refusal:
        make_trainer([*SMALL, f"output_dir={tmp_path}", *overrides])
    assert "\n" not in str(refusal.value)
