"""The Replica's public behaviour in one process, and its small parts."""

import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rdzv
from rdzv.base.console import plain
from rdzv.base.errors import GenerationBroken
from rdzv.base.timeouts import timeouts
from rdzv.group import transfer
from rdzv.group.base import Alone
from rdzv.group.gloo import GlooGroup
from rdzv.group.transfer import broadcast_tensors
from tests.harness.processes import until
from tests.workload.checker import newest


@pytest.fixture
def open_replica(tmp_path):
    return lambda model, **more: rdzv.Replica({"model": model}, rdzv.Settings(directory=tmp_path, **more))


def test_a_failed_step_comes_again_with_its_buffers_put_back(open_replica, monkeypatch):
    faults = [True, False, False, True, False]

    def gather(self, value):
        if isinstance(value, tuple) and faults.pop(0):
            raise GenerationBroken("a test")
        return [value]

    monkeypatch.setattr(Alone, "gather", gather)
    model, seen = nn.BatchNorm1d(2), []
    with open_replica(model, steps=3) as replica:
        for step in replica.steps():
            step.backward(model(torch.randn(4, 2)).sum())
            seen.append((step.number, step.commit()))
    assert seen == [(1, False), (1, True), (2, True), (3, False), (3, True)]
    assert model.num_batches_tracked == 3


def test_gradients_and_metrics_are_weighted_means(open_replica):
    model = nn.Linear(1, 1, bias=False)
    with open_replica(model, steps=1) as replica:
        for step in replica.steps():
            step.backward(model.weight.sum() * 2, weight=1, metrics={"some": 8})
            step.backward(model.weight.sum() * 6, weight=3)
            step.backward(model.weight.sum() * torch.nan, weight=0)
            assert step.commit()
    assert model.weight.grad.item() == 5
    assert step.metrics["some"] == 8


def run_loop(kind, model, loop, **settings):
    if kind == "Replica":
        with rdzv.Replica({"model": model}, rdzv.Settings(**settings)) as replica:
            loop(replica.steps())
    else:
        with rdzv.Team(model, rdzv.Settings(**settings), torch.device("cpu")) as team:
            team.work(lambda team: loop(team.steps({"model": model})))


@pytest.mark.parametrize("kind", ["Replica", "Team"])
def test_an_fp16_overflow_repeats_the_step_with_a_smaller_scale_and_its_buffers_put_back(tmp_path, kind):
    def loop(steps):
        for step in steps:
            model(torch.randn(4, 1))
            step.backward(model.weight.half().float().sum() * 256)  # fp16 ends just below 256 * 256
            commits.append(step.commit())

    model, commits = nn.BatchNorm1d(1), []
    run_loop(kind, model, loop, steps=1, loss_scaling=True, directory=tmp_path)
    assert commits == [False, False, False, True]
    assert (model.weight.grad.item(), model.num_batches_tracked) == (256, 1)


@pytest.mark.parametrize("kind", ["Replica", "Team"])
@pytest.mark.parametrize(("commits", "message"), [(0, "must call step"), (2, "once for each step")])
def test_a_loop_that_does_not_commit_once_is_told(tmp_path, kind, commits, message):
    def loop(steps):
        for step in steps:
            for _ in range(commits):
                step.commit()

    with pytest.raises(rdzv.RdzvError, match=message):
        run_loop(kind, nn.Linear(1, 1), loop, steps=1, directory=tmp_path)


def test_forgetting_with_is_explained(open_replica):
    replica = open_replica(model := nn.Linear(1, 1), steps=1)
    team = rdzv.Team(model, rdzv.Settings(steps=1), torch.device("cpu"))
    for use in (lambda: next(replica.steps()), lambda: replica.run, lambda: replica.log("a", 1), lambda: team.work(id)):
        with pytest.raises(rdzv.RdzvError, match=r"with rdzv\.(Replica|Team)\(\.\.\.\) as"):
            use()


def test_a_second_ctrl_c_does_not_wait_for_the_step_but_still_saves(open_replica, tmp_path, capfd):
    with pytest.raises(KeyboardInterrupt), open_replica(model := nn.BatchNorm1d(1), steps=9, run="it") as replica:
        for step in replica.steps():
            step.backward(model(torch.randn(4, 1)).sum())
            if step.number == 3:
                signal.raise_signal(signal.SIGINT)
                assert "Leaving after this step" in capfd.readouterr().err
                signal.raise_signal(signal.SIGINT)
            step.commit()
    manifest, weights = newest(tmp_path / "runs/it")
    assert manifest.position.step == weights["num_batches_tracked"] == 2


def test_a_loop_that_stops_early_is_saved(open_replica):
    for expected in (1, 2):
        with open_replica(nn.Linear(1, 1), steps=9) as replica:
            step = next(replica.steps())
            assert (step.number, step.commit()) == (expected, True)


def test_an_exception_after_an_evaluation_loses_nothing_and_sparse_buffers_are_kept(open_replica):
    def build(scale):
        model = nn.Linear(1, 1)
        model.register_buffer("edges", (scale * torch.eye(3)).to_sparse())
        return model

    with pytest.raises(KeyError), open_replica(build(2), steps=9, evaluate_every=2) as replica:
        for step in replica.steps():
            if step.commit() and step.is_evaluation:
                raise KeyError
    with open_replica(model := build(1), steps=9, evaluate_every=2) as replica:
        assert next(replica.steps()).number == 3
    assert model.edges.to_dense().trace() == 6


def test_groups_gather_long_values_and_send_any_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "PIECE_BYTES", transfer.ALIGNMENT)
    results, extra = {}, "long" * 9999
    tensors = {"a": torch.rand(2, 3).T, "b": torch.tensor(True), "c": torch.ones(0), "d": torch.ones(3).bfloat16()}

    def work(rank):
        group = GlooGroup(dist.FileStore(str(tmp_path / "store"), 2), rank, ["x", "y"], "127.0.0.1", lambda _: None)
        gathered = group.gather("é" * 999 * rank)
        results[rank] = (
            gathered,
            broadcast_tensors(group, 1, tensors if rank else None),
            group.broadcast_value(extra * rank, 1),
        )
        group.close()

    threads = [threading.Thread(target=work, args=[rank], daemon=True) for rank in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    gathered, received, received_extra = results[0]
    assert (gathered, received_extra) == (["", "é" * 999], extra)
    torch.testing.assert_close(received, tensors, rtol=0, atol=0)


def test_a_step_that_is_one_slow_micro_batch_is_no_hang(open_replica, monkeypatch, capsys):
    monkeypatch.setattr(timeouts, "hang", 0.3)
    with open_replica(model := nn.Linear(1, 1), steps=2) as replica:
        for step in replica.steps():
            until(lambda: replica._watchdog.activity().seconds >= 1, "a slow forward pass")
            step.backward(model.weight.sum())
            step.commit()
    assert "longer than usual" not in capsys.readouterr().err


def test_a_dropped_worker_that_never_wakes_ends_as_a_crash(lab):
    script = """
import threading
from rdzv.health import watchdog
from rdzv.base.timeouts import timeouts
timeouts.hang_first_time = 0.3
watchdog.Watchdog(was_dropped=lambda: True, run_has_ended=bool).begin("training")
threading.Event().wait()
"""
    assert "The others went on without it" in lab.machine("pc").python("-c", script).wait(1)


def test_names_from_other_machines_cannot_steer_the_terminal():
    assert plain("pc\x1b[2J\r\x9b\né") == "pc\\x1b[2J\\r\\x9b\né"
