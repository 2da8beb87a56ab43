"""The sync modes: their arithmetic, on two threads. test_faults.py takes them through faults."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import yaml
from torch import nn
from torch.utils.checkpoint import checkpoint

import rdzv
from rdzv.base.errors import GenerationBroken
from rdzv.group.gloo import GlooGroup
from rdzv.health.watchdog import Watchdog
from rdzv.sync import modes
from rdzv.sync.diloco import Rounds
from rdzv.sync.scaling import LossScale
from rdzv.sync.speed.links import measure_links
from rdzv.sync.speed.step_timer import StepTimer
from rdzv.worker.checkpoints.state import State
from rdzv.worker.progress import RunProgress
from rdzv.worker.reducers.replicated import ReplicatedReducer
from rdzv.worker.reports import StepFlags
from rdzv.worker.step_machine import StepMachine
from tests.harness.lab import ROOT


class Worker:
    """The parts of a Replica that a step needs."""

    def __init__(self, group, model, sync):
        self.group, self.rank, self.model = group, group.rank, model
        state, self.progress = State({"model": model}), RunProgress(rdzv.Settings(steps=99))
        self.mode = modes.choose(state.names, sync)
        timer, watchdog = StepTimer(self.mode, log=lambda *_: None, micro_batch=None), Mock(Watchdog)
        timer.join(group, group.gather(timer.introduction()))
        reducer = ReplicatedReducer(state, group, LossScale(False), watchdog, self.mode, timer)
        self.machine = StepMachine(reducer, self.progress, watchdog, own_flags=lambda: StepFlags.NONE, on_commit=Mock())

    @property
    def number(self):
        return self.progress.position.step

    def step(self, loss_of, weight=1):
        step = self.machine.begin()
        step.backward(loss_of(self.model), weight, last=True)
        return step.commit()

    def descend(self, direction, weight=1):
        self.step(lambda model: (model.weight * direction).sum(), weight)
        self.model.weight.data -= self.model.weight.grad
        if self.mode.merge_is_due(self.number):
            self.mode.merge(self.group, self.number)


@pytest.fixture
def on_two(tmp_path):
    def run(work, build, **sync):
        def start(rank):
            def give_up(seconds):
                assert seconds < 30

            group = GlooGroup(dist.FileStore(str(tmp_path / "store"), 2), rank, ["a", "b"], "127.0.0.1", give_up)
            return work(Worker(group, models[rank], rdzv.Sync(**sync)))

        models = [torch.manual_seed(0) and build() for _ in range(2)]
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(start, range(2)))

    return run


def zeros(rows=20, columns=30):
    layer = nn.Linear(columns, rows, bias=False).double()
    nn.init.zeros_(layer.weight)
    return layer


def test_buckets_leave_while_the_backward_pass_runs_and_a_step_waits_once(on_two):
    def work(worker):
        events, group = [], worker.group
        start_sum, wait = group.start_sum, group.wait
        group.start_sum = lambda tensor: events.append("start_sum") or start_sum(tensor)
        group.wait = lambda: events.append("wait") or wait()
        for _ in range(3):
            events.clear()
            inputs = torch.full([4, 8], worker.rank + 1.0).cumsum(0).requires_grad_()
            inputs.register_hook(lambda _: events.append("first layer"))
            worker.step(lambda model, inputs=inputs: model(inputs).square().sum())
        return events, worker.model.state_dict()

    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8))

    (events, first), (_, second) = on_two(work, build, bucket_mb=1e-4)
    assert events[: events.index("first layer")].count("start_sum") >= 2
    assert events.count("wait") == 1
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_gradient_that_grows_after_it_has_left_makes_the_step_come_again(on_two):
    def twice(model):
        hidden = checkpoint(model, torch.ones(1, requires_grad=True), use_reentrant=True)
        return checkpoint(model, hidden, use_reentrant=True).sum()

    def work(worker):
        commits = [worker.step(twice), worker.step(twice)]
        return commits, worker.model.weight.grad.item() / worker.model.weight.item()

    assert on_two(work, lambda: nn.Linear(1, 1, bias=False)) == [([False, True], pytest.approx(2))] * 2


def test_half_sends_16_bits_and_cannot_overflow_as_fp16_would(on_two):
    def work(worker):
        sent, start_sum = [], worker.group.start_sum
        worker.group.start_sum = lambda tensor: sent.append(tensor.nbytes) or start_sum(tensor)
        worker.descend([1e9, 3e9][worker.rank])
        return sent[0], worker.model.weight.grad.mean().item()

    assert on_two(work, zeros, mode="half") == [(2 * 600, pytest.approx(2e9, rel=0.01))] * 2


def test_powersgd_only_delays_what_it_leaves_out(on_two):
    gradients = torch.randn(6, 2, 20, 30, dtype=torch.float64)

    def work(worker):
        ranks = []
        for gradient in gradients:
            worker.descend(gradient[worker.rank])
            ranks.append(int(torch.linalg.matrix_rank(worker.model.weight.grad)))
        return ranks, worker.model.weight.data, worker.mode.state.errors[worker.model.weight]

    (ranks, weights, error), (_, other_weights, other_error) = on_two(
        work, zeros, mode="powersgd", rank=2, warmup_steps=2
    )
    assert ranks == [20, 20, 2, 2, 2, 2]
    assert torch.equal(weights, other_weights)
    torch.testing.assert_close(weights - (error + other_error) / 2, -gradients.sum(0).mean(0))


@pytest.mark.parametrize("early_merge_at", [None, 2, 5])
def test_diloco_weighs_copies_by_their_work_and_an_early_merge_leaves_the_rounds_alone(on_two, early_merge_at):
    def work(worker):
        seen = []
        for _ in range(7):
            worker.descend([1, 5][worker.rank], weight=[3, 1][worker.rank])  # the mean is 2
            if worker.number == early_merge_at:
                worker.mode.merge(worker.group, worker.number)
            seen.append(worker.model.weight[0, 0].item())
        return seen

    first, second = on_two(work, zeros, mode="diloco", warmup_steps=1, every=3, outer_lr=0.5, outer_momentum=0.5)
    assert first[2] != second[2]
    after_one_round = -2 - 0.5 * (6 + 0.5 * 6)
    after_two = after_one_round - 0.5 * (6 + 0.5 * 9)
    assert first[::3] == second[::3] == pytest.approx([-2, after_one_round, after_two], rel=0.01)


def test_a_transfer_reaches_its_target_and_links_can_be_timed(on_two):
    def work(worker):
        tensor = torch.full([2, 3], worker.rank)
        worker.group.start_transfer(tensor, 1, 0)
        worker.group.wait()
        return tensor.sum().item(), measure_links(worker.group)

    (first, links), (second, same_links) = on_two(work, zeros)
    assert (first, second, list(links)) == (6, 6, ["a", "b"])
    assert links == same_links


@pytest.mark.parametrize("mode", ["exact", "half", "powersgd", "diloco", "stream"])
def test_hydra_and_python_have_the_same_defaults(mode):
    assert rdzv.Sync(**yaml.safe_load((ROOT / f"conf/sync/{mode}.yaml").read_text())) == rdzv.Sync(mode=mode)


def test_a_fault_in_the_very_last_merge_does_not_end_the_run_unmerged(tmp_path, monkeypatch):
    merges, merge = [], Rounds.merge

    def fail_once(rounds, group, step):
        merges.append(step)
        if merges == [0, 3]:
            raise GenerationBroken("a peer was lost")
        merge(rounds, group, step)

    monkeypatch.setattr(Rounds, "merge", fail_once)
    model, sync = nn.Linear(1, 1), rdzv.Sync(mode="diloco", warmup_steps=0)
    with rdzv.Replica({"model": model}, rdzv.Settings(steps=3, sync=sync, directory=tmp_path)) as replica:
        for step in replica.steps():
            step.backward(model.weight.sum())
            step.commit()
    assert merges == [0, 3, 3]


def test_backward_after_the_last_is_refused(tmp_path):
    model, settings = nn.Linear(1, 1), rdzv.Settings(steps=1, directory=tmp_path)
    with pytest.raises(rdzv.RdzvError, match="after last=True"), rdzv.Replica({"model": model}, settings) as replica:
        for step in replica.steps():
            for _ in range(2):
                step.backward(model.weight.sum(), last=True)
