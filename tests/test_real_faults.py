"""Each kind of fault once, on real processes and a real etcd. test_faults.py has the variations, on threads."""

import time

import pytest

from tests.harness.processes import is_alive, until
from tests.workload.checker import check, newest
from tests.workload.job import Job, arm, commits, trains
from tests.workload.run import Run, saved_step

pytestmark = pytest.mark.slow


def assert_undisturbed(machine):
    """One process did every step, each once."""
    done = commits(machine)
    assert len({commit.pid for commit in done}) == 1
    assert [commit.step for commit in done] == list(range(1, len(done) + 1))


def test_a_killed_worker_restarts_and_a_killed_rank_zero_is_left_behind(lan):
    run = Run(lan, "ab", flags=["--max-restarts=1"])
    a, b = run.machines
    run.nodes[b].workers()[0].kill()
    run.nodes[b].expect("Caught up with the others")
    trains(b, workers=2)
    assert_undisturbed(a)
    run.nodes[a].kill()
    trains(b, workers=1)
    run.finish(b)
    assert len({commit.pid for commit in commits(b)}) == 2
    assert "Restarting" not in run.nodes[a].output


def test_a_stall_evicts_nobody_but_a_pulled_cable_or_a_freeze_does_until_it_ends(lan):
    run = Run(lan, "ab")
    a, b = run.machines
    b.port.drop_packets_to(a.port)
    b.port.drop_packets_to(lan.mac.port)
    time.sleep(1)  # the fault's length
    b.port.pass_packets_to(a.port)
    b.port.pass_packets_to(lan.mac.port)
    trains(a, steps=5)
    assert {commit.workers for commit in commits(a)} == {2}

    (worker,) = run.nodes[b].workers()
    for begin, end in [
        (b.port.pull_cable, b.port.plug_cable),
        (run.nodes[b].freeze, run.nodes[b].thaw),
        (worker.suspend, worker.resume),
    ]:
        begin()
        trains(a, workers=1)
        end()
        trains(b, workers=2)
    run.finish(a, b)
    assert_undisturbed(a)
    assert len({commit.pid for commit in commits(b)}) == 1
    assert "hangs" not in run.nodes[a].output


def test_ctrl_c_leaves_after_the_step_and_the_last_one_out_saves(lab):
    run = Run(lab, "ab")
    a, b = run.machines
    family = run.nodes[a].family() + run.nodes[b].family()
    run.nodes[a].ctrl_c()
    assert "The others go on" in run.nodes[a].wait("failure")
    trains(b, workers=1)
    assert "Regrouping" not in run.nodes[b].output
    run.nodes[b].popen.kill()  # only the agent
    until(lambda: not any(map(is_alive, family)), "the workers to end")
    assert newest(lab.mac.run_folder())[0].position.step == commits(b)[-1].step


def test_training_goes_on_while_the_mac_sleeps_or_loses_etcd(lan):
    run = Run(lan, "ab", "checkpoint.every_seconds=1")
    a, b = run.machines
    groups = run.nodes[a].count("Training with")
    lan.coordinator.freeze()
    asleep_until = trains(a, steps=11).step
    lan.coordinator.thaw()
    lan.coordinator.children("etcd")[0].kill()
    lan.coordinator.expect("etcd has stopped")
    until(lambda: saved_step(lan.mac) >= asleep_until, "the queued checkpoint")
    lan.coordinator.kill()
    trains(a, steps=5)
    lan.serve()  # with an empty etcd
    trains(a, steps=9)
    assert run.nodes[a].count("Training with") == groups
    run.finish(a, b)


def test_a_call_that_holds_the_gil_is_no_fault_until_it_is_a_hang(lan):
    arm(lan.machine("b"), "hold the GIL for 13")  # longer than a lease, and than a peer may be out of reach
    run = Run(lan, "ab")
    a, b = run.machines
    assert "TRAP hold" in run.nodes[b].output
    assert "Regrouping" not in run.nodes[a].output + run.nodes[b].output
    arm(b, "hold the GIL for 9999")
    run.nodes[a].expect("b hangs in its own code")
    run.finish(a)
    assert "in one call that holds Python's GIL" in run.nodes[b].wait("failure")
    assert_undisturbed(a)


def test_a_slow_link_is_no_fault_even_with_an_upload_on_it(lan):
    for name in "ab":
        lan.machine(name).port.limit("10mbit")
    job = Job(steps=3, ballast=320_000)  # each sum takes longer than a lease lasts
    lan.serve()
    for node in [job.start(lan.machine(name), "checkpoint.every_seconds=0", nnodes=2) for name in "ab"]:
        assert "Regrouping" not in node.wait()
    check(lan.mac.run_folder(), job)
