"""Each fault on its own, with workers on threads. Every run must end as a plain loop does.

test_real_faults.py has each kind of fault once more, on real processes. bench/ measures how long the pauses are.
"""

import shutil
import threading
from contextlib import ExitStack, closing
from statistics import fmean

import pytest

import rdzv
from rdzv.base.timeouts import timeouts
from rdzv.health import verdict
from rdzv.membership.generation_store import GenerationStore
from rdzv.sync.diloco import Rounds
from tests.in_process import workload
from tests.in_process.links import this_node
from tests.in_process.run import ThreadRun
from tests.workload.checker import check_agreement, curves, newest

OFTEN = {"checkpoint_every_seconds": 0.1}


@pytest.fixture
def new_run(tmp_path, monkeypatch):
    with ExitStack() as runs:
        yield lambda **options: runs.enter_context(closing(ThreadRun(tmp_path, monkeypatch, **options)))


@pytest.fixture
def quick_hangs(monkeypatch):
    """Call it once a worker hangs, so that no other is timed so strictly before."""

    def shorten():
        monkeypatch.setattr(timeouts, "hang", 0.5)
        monkeypatch.setattr(verdict, "SLACK", 0)
        monkeypatch.setattr(verdict, "DEADLINES_BEFORE_EXIT", 1000)

    return shorten


def add_place(monkeypatch, owner, method, place):
    """Lets a trap spring as the method is called."""
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *given: this_node.get().reach(place) or original(*given))


def hang(node, quick_hangs):
    assert node.at("its own code", node.hang).wait(60)
    quick_hangs()


def assert_undisturbed(node):
    assert [commit.step for commit in node.commits] == list(range(1, len(node.commits) + 1))


def test_a_death_is_seen_before_its_lease_lapses_and_the_worker_may_come_back(new_run):
    a, b, c = (run := new_run()).start("abc")
    b.at("its own code", b.die)
    a.until(lambda: "b is gone" in a.output + c.output, "the verdict")
    b.etcd.expire_leases()
    a.trains(workers=2)
    b.wait("killed")
    b.start().expect("Caught up with the others")
    b.trains(workers=3)
    a.kill("the reduction")
    c.trains(workers=2)
    run.finish(b, c)


def test_the_check_fails_a_run_whose_weights_were_touched(new_run):
    (a,) = (run := new_run()).start("a")
    assert a.at("its own code", lambda: a.model[0].weight.data.add_(1e-6)).wait(60)
    with pytest.raises(AssertionError, match="not close"):
        run.finish(a)


def test_a_pulled_cable_evicts_a_node_until_it_is_back(new_run):
    a, b = (run := new_run()).start("ab")
    b.pull_cable()
    b.etcd.expire_leases()
    a.trains(workers=1)
    b.expect("No answer from etcd")
    b.plug_cable()
    b.trains(workers=2)
    run.finish(a, b)
    assert_undisturbed(a)


def test_a_lapsed_lease_evicts_nobody_who_still_answers(new_run):
    a, b = (run := new_run()).start("ab")
    b.lose_coordinator()
    b.etcd.expire_leases()
    a.trains(workers=2, steps=5)
    b.regain_coordinator()
    run.finish(a, b)
    assert "Regrouping" not in a.output + b.output


def test_training_goes_on_while_the_mac_is_away_and_when_etcd_loses_its_data(new_run):
    a, b, c = (run := new_run(**OFTEN)).start("abc")
    groups = a.count("Training with")
    for node in (a, b, c):
        node.lose_coordinator()
    away_until = a.trains(steps=5)
    a.until(lambda: a.saved_step >= away_until, "a checkpoint of its own")
    assert run.saved_step < away_until
    run.etcd.wipe()
    for node in (a, b, c):
        node.regain_coordinator()
    a.until(lambda: run.saved_step >= away_until, "the queued checkpoint")
    a.until(lambda: any(key.endswith("generation") for key in list(run.etcd.entries)), "etcd to be restored")
    a.trains(workers=3)
    assert a.count("Training with") == groups

    for node in (a, b):
        node.lose_coordinator()
    c.kill()
    a.expect("No answer from etcd")
    a.until(lambda: a.saved_step == a.commits[-1].step, "the survivors to save")
    for node in (a, b):
        node.regain_coordinator()
    a.trains(workers=2)
    run.finish(a, b)


def test_a_worker_that_is_told_to_leave_ends_its_step_and_the_last_one_out_saves(new_run):
    a, b = (run := new_run()).start("ab")
    a.order_to_leave()
    a.wait("left")
    b.trains(workers=1)
    b.order_to_leave()
    b.wait("left")
    assert "The others go on" in a.output and "Regrouping" not in b.output
    assert run.saved_step == b.commits[-1].step
    a.start().expect(f"Resuming from step {b.commits[-1].step},")
    run.finish(a)


def test_too_few_nodes_save_and_wait_and_a_spare_steps_in(new_run):
    a, b = (run := new_run(nnodes=(2, 2))).start("ab")
    b.kill()
    a.expect("Waiting for more nodes: 1 of 2")
    a.until(lambda: run.saved_step == a.commits[-1].step, "the save")
    b.start().trains(workers=2)
    c, d = run.node("c"), run.node("d")
    c.start().expect("Waiting as a spare")
    d.start().expect("Waiting as a spare")
    a.kill()
    c.trains(workers=2)
    run.finish(b, c, d)
    assert not d.commits


def test_a_hung_worker_is_named_and_dropped_until_it_wakes(new_run, quick_hangs):
    a, b = (run := new_run()).start("ab")
    hang(b, quick_hangs)
    a.expect("b hangs in its own code")
    b.expect("(?s)has been training for.*in hang")
    a.trains(workers=1)
    b.released.set()
    b.trains(workers=2)
    hang(a, quick_hangs)  # for good
    b.trains(workers=1)
    run.finish(b)
    a.wait("ended by its watchdog")
    assert "The others went on without it" in a.output


def test_a_slow_first_step_is_no_hang(new_run, monkeypatch):
    def be_slow():
        monkeypatch.setattr(timeouts, "hang", 0.3)
        b.until(lambda: any("/activity/" in key for key in list(run.etcd.entries)), "word of its slow work")
        monkeypatch.setattr(timeouts, "hang", 10)

    b = (run := new_run()).node("b")
    b.at("its own code", be_slow)
    a, b = run.start("ab")
    run.finish(a, b)
    assert "Regrouping" not in a.output and "longer than usual" not in b.output


def test_when_two_pcs_lose_each_other_the_relay_steps_in_until_they_are_back(new_run):
    a, b = (run := new_run()).start("ab")
    since = len(a.commits)
    b.is_cut_off = True
    b.expect("Using the relay")
    a.trains(workers=2)
    b.is_cut_off = False
    b.expect("Using Gloo", times=2)
    run.finish(a, b)
    assert {commit.workers for commit in a.commits[since:]} == {2}


@pytest.mark.parametrize("fault", ["death", "cable", "hub", "hang", "coordinator"])
def test_through_the_relay_a_fault_costs_nothing_but_time(new_run, quick_hangs, fault):
    a, b = (run := new_run()).start("ab")
    a.is_cut_off = True
    a.expect("Using the relay")
    b.trains(workers=2)
    if fault == "death":
        b.kill("the reduction")
        a.trains(workers=1)
        b.start().expect("Caught up with the others")
    elif fault == "cable":
        b.pull_cable()
        b.etcd.expire_leases()
        a.trains(workers=1)
        b.plug_cable()
    elif fault == "hub":
        b.hub_route.disconnect()
        a.trains(workers=1)
        b.expect("This node needs the relay")
        b.hub_route.reconnect()
    elif fault == "hang":
        hang(b, quick_hangs)
        a.expect("b hangs in its own code")
        a.trains(workers=1)
        b.released.set()
    else:
        for node in (a, b):
            node.lose_coordinator()
        a.expect("No answer from etcd")
        a.until(lambda: a.saved_step >= a.commits[-1].step, "the save")
        for node in (a, b):
            node.regain_coordinator()
    b.trains(workers=2)
    run.finish(a, b)
    assert a.count("Regrouping") < 15


def test_without_a_hub_one_pc_goes_on_and_both_name_the_pair_at_fault(new_run):
    (a,), b = (run := new_run(has_hub=False)).start("a"), run.node("b")
    a.is_cut_off = True
    b.start()
    for node in (a, b):
        node.expect("a cannot reach b, as a firewall drops")
    b.expect("cannot work together")
    a.trains(workers=1)
    a.is_cut_off = False
    b.trains(workers=2)
    run.finish(a, b)


def test_the_rest_train_on_while_a_newcomer_is_stuck(new_run, monkeypatch):
    add_place(monkeypatch, GenerationStore, "exchange", "the roll call")
    (a,), b = (run := new_run()).start("a"), run.node("b")
    is_stuck = b.at("the roll call", b.hang)
    b.start().until(is_stuck.is_set, "the roll call")
    a.trains(workers=1, steps=5)
    may_answer, read = threading.Event(), a.etcd.read
    a.etcd.read = lambda prefix: may_answer.wait() and read(prefix)  # as when the Mac falls asleep
    a.trains(workers=1, steps=10)
    may_answer.set()
    b.released.set()
    b.trains(workers=2)
    run.finish(a, b)
    assert_undisturbed(a)


def test_where_gloo_cannot_connect_though_probes_pass_the_relay_steps_in(new_run):
    def refuse():
        raise RuntimeError("connection refused")

    (a,), b = (run := new_run()).start("a"), run.node("b")
    b.at("connecting Gloo", refuse)
    b.start().expect("(?s)Gloo could not connect.*Using the relay")
    b.trains(workers=2)
    run.finish(a, b)


def test_two_histories_become_one(new_run):
    (a,), b = (run := new_run(**OFTEN)).start("a"), run.node("b")
    a.until(lambda: run.saved_step, "a checkpoint")
    a.lose_coordinator()
    a.etcd.expire_leases()
    a.trains(steps=5)
    b.start().trains(workers=1)
    b.pace_seconds *= 10  # so that a is ahead when they meet
    a.until(lambda: a.commits[-1].step > b.commits[-1].step + 10, "a clear lead")
    a.regain_coordinator()
    b.expect("Caught up with the others")
    b.trains(workers=2)
    run.finish(a, b)


@pytest.mark.parametrize("place", ["before step", "after evaluation"])
def test_a_death_at_the_very_end(new_run, place):
    a, b = (run := new_run()).start("ab")
    run.end_soon(lambda last_step: a.at(f"{place} {last_step}", a.die))
    a.wait("killed")
    a.etcd.expire_leases()
    b.wait()
    run.check(run.mac.run_folder)


def test_after_a_power_cut_the_newest_whole_checkpoint_wins_wherever_it_is(new_run):
    a, b = (run := new_run(nnodes=(2, 2), **OFTEN)).start("ab")
    for node in (a, b):
        node.lose_coordinator()
    for _ in range(3):
        b.until(lambda saved=b.saved_step: b.saved_step > saved, "another checkpoint")
    together = threading.Barrier(2, timeout=60)

    def cut_power(step):
        for node in (a, b):
            node.at(f"before step {step}", lambda node=node: (together.wait(), node.die()))

    run.at_a_coming_step(cut_power)
    for node in (a, b):
        node.wait("killed")
        node.etcd.expire_leases()
    shutil.rmtree(a.folder)
    *_, whole, damaged = sorted(b.run_folder.glob("checkpoints/step-*"))
    (damaged / "model.safetensors").write_bytes(b"")
    a.start()
    b.start().expect(f"(?s){damaged.name} is damaged.*Resuming from step {int(whole.name[5:13])},")
    run.finish(a, b)


def test_replicas_that_drift_apart_are_brought_back_and_a_large_gap_is_reported(new_run):
    a, b = (run := new_run()).start("ab")
    b.at("its own code", lambda: b.model[0].weight.data.mul_(1.5))
    b.expect("away from the others")
    run.end_soon()
    for node in (a, b):
        node.wait()
    assert "away from the others" not in a.output
    assert newest(a.run_folder)[0].files == newest(b.run_folder)[0].files


@pytest.mark.parametrize(
    ("sync", "place"),
    [
        (rdzv.Sync(mode="powersgd", rank=2, warmup_steps=5), "the reduction"),
        (rdzv.Sync(mode="diloco", every=4, warmup_steps=5), "a merge"),
    ],
    ids=["powersgd", "diloco"],
)
def test_a_sync_mode_with_state_survives_a_death_heals_and_resumes(new_run, monkeypatch, sync, place):
    """`half` keeps no state, and so meets a fault just as `exact` does."""
    add_place(monkeypatch, Rounds, "_average", "a merge")
    a, b = (run := new_run(sync=sync, nnodes=(2, 2))).start("ab")
    a.trains(steps=10)
    b.kill(place)
    b.start().expect("Caught up with the others")
    b.trains(workers=2, steps=10)
    for node in (a, b):
        node.order_to_leave()
    for node in (a, b):
        node.wait("left")
    run.start("ab")[0].trains(steps=30)
    run.end_soon()
    for node in (a, b):
        node.wait()
    assert "Resuming from step" in a.output + b.output and "Warning" not in a.output + b.output
    check_agreement([a.run_folder, b.run_folder])
    steps, losses = zip(*curves(run.mac.run_folder)["train/loss"], strict=True)
    exact = workload.plain_result(run.steps).losses
    assert steps == tuple(range(1, run.steps + 1))
    assert losses[:5] == pytest.approx(exact[:5]) and losses != pytest.approx(exact)
    assert fmean(losses[-10:]) < fmean(exact[-10:]) + losses[0] / 4  # how close it comes depends on the shares
