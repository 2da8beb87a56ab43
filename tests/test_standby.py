"""Standby in whole runs. On threads, the measurements are scripted, so that a busy machine decides as an idle one."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

import rdzv
from rdzv.base.timeouts import timeouts
from rdzv.membership.records import Link
from rdzv.sync.speed import reporter
from rdzv.sync.speed.profile import Profile
from rdzv.worker.cluster import meter, standby
from rdzv.worker.reducers import dry_run
from rdzv.worker.workload import Timing, Workload
from tests.in_process.links import this_node
from tests.in_process.node import Node
from tests.in_process.run import ThreadRun
from tests.in_process.traffic import count_traffic
from tests.workload.checker import check
from tests.workload.job import Job, full_speed

SLOW, FAST = 100, 1e9  # bytes a second
ON_STANDBY = r"\w is on standby: a step takes"


class Measurements:
    def __init__(self, monkeypatch):
        self.link, self.batch_seconds, self.step_seconds = SLOW, {}, {}
        real = Workload.timing.fget

        def timing(workload):
            node = this_node.get()
            if not real(workload).batch_seconds:
                return Timing()
            measured = self.step_seconds.get(node.commits[-1].workers) if workload._recent else None
            return Timing(self.batch_seconds.get(node.name, 1), pieces=4, step_seconds=measured)

        def time_links(session, hub, peers, seconds):
            return {peer.node: Link(bytes_per_second=self.link) for peer in peers}

        monkeypatch.setattr(Workload, "timing", property(timing))
        monkeypatch.setattr(meter, "time_links", time_links)
        monkeypatch.setattr(standby, "REVIEW_EVERY_SECONDS", 0.05)
        for name in ("standby_doubt", "standby_checkpoint_interval", "link_timing_interval"):
            monkeypatch.setattr(timeouts, name, 0.1)
        monkeypatch.setattr(timeouts, "timing_others", 120)


@pytest.fixture
def measured(monkeypatch):
    return Measurements(monkeypatch)


@pytest.fixture
def run(tmp_path, monkeypatch, measured):
    with closing(ThreadRun(tmp_path, monkeypatch, standby="auto", checkpoint_every_seconds=0.3)) as run:
        yield run


def with_a_spare(run):
    (a,) = run.start("a")
    b = run.node("b").start()
    for node in (a, b):
        node.expect("b is on standby")
    return a, b


def test_a_newcomer_that_would_not_pay_is_never_healed_and_steps_in_from_a_recent_checkpoint(run, monkeypatch):
    traffic = count_traffic(monkeypatch)
    a, b = with_a_spare(run)
    reached = a.commits[-1].step
    b.until(lambda: (b.saved_step or 0) > reached, "a later checkpoint")
    assert not (b.commits or traffic["heal", "b"] or a.count("Regrouping"))
    assert a.count("Training with") == a.count(ON_STANDBY) == 1
    a.kill()
    assert b.trains(workers=1) > reached
    assert b.count(f"No longer on standby: this node trains from step {b.commits[0].step}")
    run.finish(b)


def test_a_spare_goes_on_from_the_very_step_at_which_the_training_node_left(run):
    a, b = with_a_spare(run)
    a.order_to_leave()
    a.wait("left")
    assert a.count("A node on standby goes on from there")
    b.trains()
    assert b.commits[0].step == a.commits[-1].step + 1
    a.start().expect(ON_STANDBY, times=2)
    run.finish(a, b)


def test_a_spare_joins_once_it_would_pay_and_if_it_does_not_it_leaves_for_good(run, measured):
    a, b = with_a_spare(run)
    measured.link = FAST
    b.trains(workers=2)
    measured.step_seconds[2] = 3
    b.expect(r"b is on standby: a step takes 1\.0 s without it, and 3\.0 s with it")
    a.trains(workers=1, steps=30)
    assert a.count("Training with") == 3
    b.order_to_leave()
    b.wait("left")
    assert b.count("in which this node was on standby")
    run.finish(a)


def test_a_faster_newcomer_on_a_slow_link_takes_over_without_a_step_together(run, measured):
    measured.batch_seconds["b"] = 0.2
    (a,) = run.start("a")
    b = run.node("b").start()
    b.trains(workers=1)
    a.expect("a is on standby")
    b.trains(workers=1, steps=30)
    assert b.commits[0].step == a.commits[-1].step + 1
    assert a.count("Training with") == b.count("Training with") == 2, "the handover happened once"
    assert {each.workers for each in a.commits + b.commits} == {1}
    run.finish(a, b)


def test_nodes_that_start_together_choose_before_the_first_step_and_keep_their_minimum(run, measured, monkeypatch):
    run.nnodes, measured.batch_seconds = (2, 8), {"a": 9}
    monkeypatch.setattr(timeouts, "last_call", 120)
    a, b, c = (run.node(name).start() for name in "abc")
    a.until(lambda: sum("/members/" in key for key in list(run.etcd.entries)) == 3, "all three in etcd")
    monkeypatch.setattr(timeouts, "last_call", 0.2)
    b.trains(workers=2)
    a.expect("a is on standby")
    assert (b.commits[0], a.commits) == ((1, 2), [])
    c.kill()
    a.trains(workers=2)
    run.finish(a, b)


def test_a_run_says_when_its_minimum_of_nodes_keeps_it_slow(run, monkeypatch):
    monkeypatch.setattr(reporter, "VERDICT_SECONDS", 0)
    monkeypatch.setattr(Profile, "speedup", 0.5)
    run.nnodes = (2, 8)
    a, b = run.start("ab")
    a.expect("The minimum of --nnodes, 2, keeps this run slow")
    run.finish(a, b)


def test_a_lone_node_that_is_cut_off_is_replaced_and_returns_as_a_spare(run):
    a, b = with_a_spare(run)
    a.at("its own code", a.hang).wait(60)
    a.pull_cable()
    a.etcd.expire_leases()
    b.until(lambda: b.commits and b.commits[-1].step > a.commits[-1].step + 1, "overtaking")
    a.plug_cable()
    a.released.set()
    a.expect("a is on standby")
    assert b.count("Training with") == 1
    run.finish(a, b)


def test_off_on_one_node_puts_all_to_work(run):
    a, b = with_a_spare(run)
    run.settings = rdzv.Settings(**vars(run.settings) | {"standby": "off"})
    c = run.node("c").start()
    b.trains(workers=3)
    run.finish(a, b, c)


class WholeBatchEach(Node):
    def _train(self, replica, optimizer):
        for step in replica.steps():
            step.backward(self.model[0].weight.sum() / replica.nodes)
            if step.commit() and replica.nodes == 2:
                return


def test_a_loop_that_does_not_share_its_batch_uses_every_node_as_its_result_depends_on_them(run):
    nodes = [run.nodes.setdefault(name, WholeBatchEach(run, name)).start() for name in "ab"]
    for node in nodes:
        node.wait()
    assert "is on standby" not in run.logs


class NoMicroBatches(Node):
    def _train(self, replica, optimizer):
        for step in replica.steps():
            step.share(4)
            if step.commit() and replica.nodes == 2:
                return


def test_a_loop_that_cannot_be_timed_lets_a_newcomer_in(run):
    first = run.nodes.setdefault("a", NoMicroBatches(run, "a")).start()
    first.expect("Training with 1 worker")
    run.nodes.setdefault("b", NoMicroBatches(run, "b")).start().wait()
    first.wait()
    assert "is on standby" not in run.logs


def test_if_standby_itself_fails_all_nodes_train(run, monkeypatch):
    a, b = with_a_spare(run)
    monkeypatch.setattr(meter, "time_links", lambda *_: 1 / 0)
    b.expect("Standby is off for this run.*ZeroDivisionError")
    b.trains(workers=2)
    run.finish(a, b)


@pytest.mark.parametrize(("micro_batch", "pieces"), [(16, 1), ("auto", 8)])
def test_a_dry_run_cuts_the_batch_as_a_group_would_and_does_not_time_its_first_pass(
    tmp_path, monkeypatch, micro_batch, pieces
):
    clock, timed, model = [0.0], [], torch.nn.Linear(1, 1)
    monkeypatch.setattr(dry_run, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    loader = rdzv.Loader(torch.ones(16, 1), rdzv.Order(16, 16, 16, seed=0))
    with rdzv.Replica({"model": model}, rdzv.Settings(steps=1, directory=tmp_path, micro_batch=micro_batch)) as replica:
        for step in replica._run_dry(SimpleNamespace(ran_dry=lambda *found: timed.extend(found))):
            for batch, weight, _ in loader.micro_batches(step):
                step.backward(model(batch).mean(), weight)
                clock[0] += len(batch) if clock[0] else 1000
            assert not step.commit()
    assert timed == [16, pieces, 16 / pieces]


@pytest.mark.slow
def test_on_a_slow_link_one_pc_trains_the_other_says_why_and_takes_over_with_the_same_result(lan):
    lan.serve()
    job, machines = Job(steps=200, ballast=100_000, eval_every=100, standby="auto"), [*map(lan.machine, "ab")]
    for machine in machines:
        machine.port.limit("8mbit")
    nodes = [job.start(machine, "checkpoint.every_seconds=1", pace=0.2) for machine in machines]
    name = nodes[0].expect(r"(\w) is on standby: .* The link carries \d\d? Mbit/s.* trainer.standby=off")[1]
    spare = lan.machine(name)
    (first,) = (each for each in machines if each is not spare)
    nodes[machines.index(first)].expect("Training with 1 worker")
    status = lan.mac.rdzv("status", "--watch")
    status.expect(rf"{name} +Linux.* standby")
    status.expect(f"{name} is on standby: a step takes")
    assert not nodes[machines.index(spare)].count("Training with")
    nodes[machines.index(first)].kill()
    full_speed(spare)
    nodes[machines.index(spare)].wait()
    check(lan.mac.run_folder(), job)
