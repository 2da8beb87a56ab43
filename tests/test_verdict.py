"""Who is dead, silent or hung: the pure decisions, and the watchdog's timing."""

import threading
from contextlib import closing

import pytest
import torch

import rdzv
from rdzv.base.timeouts import timeouts
from rdzv.health.pulse import IN_LIBRARY, Activity, Pulse
from rdzv.health.verdict import Durations, Evidence, PeerEvidence, deadline, is_hung, judge, judge_own_work
from rdzv.health.watchdog import Watchdog
from tests.harness.processes import until

HISTORY = {"training": Durations(first=1, longest=2)}


@pytest.mark.parametrize(
    ("own", "peer", "reason", "blame"),
    [
        ({}, {}, None, None),
        ({}, {"probe": "silent"}, None, None),
        ({}, {"probe": "well", "lease_has_lapsed": True}, None, None),
        ({"coordinator_silent_seconds": 999, "relay_is_unreachable": True}, {}, None, None),
        ({}, {"activity": Activity("training", 19, 20, False)}, None, None),
        ({}, {"activity": Activity("training", 21, 20, False)}, "b hangs in its own code", "hung"),
        ({}, {"probe": "gone"}, "b is gone", "gone"),
        ({}, {"probe": "unreachable"}, "b cannot be reached", None),
        ({}, {"probe": "silent", "lease_has_lapsed": True}, "b has gone silent", None),
        ({}, {"probe": "well", "has_given_up": True}, "b lost a peer", None),
        ({"is_replaced": True}, {"probe": "gone"}, "the others have regrouped", None),
        ({"moved": "b"}, {"probe": "gone"}, "b has a new address", None),
        ({"is_leaving": True}, {}, None, None),
        ({"is_leaving": True, "waited_seconds": 11}, {}, "this worker is leaving", None),
        ({"is_direct": False}, {"probe": "unreachable"}, None, None),
        ({"is_direct": False}, {"lease_has_lapsed": True}, "b has gone silent", None),
        ({"is_direct": False, "leases_count": False}, {"lease_has_lapsed": True}, None, None),
        ({"is_direct": False, "coordinator_silent_seconds": 6}, {}, "the coordinator has gone silent", None),
        ({"is_direct": False, "relay_is_unreachable": True}, {}, "this worker cannot reach the relay", None),
    ],
)
def test_the_verdict_on_a_wait(own, peer, reason, blame):
    peers = [PeerEvidence("a", "a", probe="well"), PeerEvidence("b", "b", **peer)]
    verdict = judge(Evidence(**{"waited_seconds": 1} | own, peers=peers, history=HISTORY))
    assert verdict == (reason and (reason, {"b": blame} if blame else {}))


def test_a_newcomer_is_judged_by_our_own_first_time_and_a_library_never():
    activities = [("training", 99), ("training", 130), ("updating", 130), (IN_LIBRARY, 9999)]
    verdicts = [is_hung(Activity(work, seconds, 600, True), HISTORY) for work, seconds in activities]
    assert verdicts == [False, True, False, False]


def test_a_deadline_is_learnt_for_each_kind_of_work():
    assert [deadline(work, HISTORY) for work in ("training", "evaluating", IN_LIBRARY)] == [20, 600, 1800]
    quick = dict.fromkeys(["training", "setting up", IN_LIBRARY], Durations(first=0.1))
    assert [deadline(work, quick) for work in quick] == [10, 120, 30]
    assert deadline("training", {"training": Durations(first=50)}) == 500
    assert deadline("training", {"training": Durations(first=50, longest=0)}) == 10


@pytest.mark.parametrize(
    ("seconds", "was_dropped", "run_has_ended", "state"),
    [
        (9, True, True, "well"),
        (999, False, False, "overdue"),
        (59, True, False, "overdue"),
        (61, True, False, "must exit"),
        (11, True, True, "must exit"),
    ],
)
def test_an_overdue_worker_is_ended_only_once_nobody_waits_for_it(seconds, was_dropped, run_has_ended, state):
    activity = Activity("training", seconds, 10, False)
    assert judge_own_work(activity, was_dropped=was_dropped, run_has_ended=run_has_ended) == state


def test_the_pieces_of_a_first_time_between_waits_count_towards_the_deadline():
    with closing(Watchdog(was_dropped=bool, run_has_ended=bool)) as watchdog:
        watchdog.share(pulse := Pulse(), "id")
        watchdog.begin("training")
        pulse.held_seconds += 50
        with watchdog.paused():
            pulse.held_seconds += 5000
        watchdog.made_progress()
        assert 500 <= watchdog.activity().deadline < 5000


def test_a_library_that_hangs_is_ended_but_not_in_its_first_call(tmp_path, monkeypatch, capsys):
    def job(team):
        def slow():
            return until(lambda: team._watchdog.activity().seconds > timeouts.hang_in_library, "a slow call")

        for _ in range(2):
            team.wait_for(slow, on_hang=killed.set, first_time=True)
            assert not killed.is_set()
        team.wait_for(int, on_hang=killed.set, first_time=True)
        assert team.wait_for(lambda: killed.wait(60), on_hang=lambda: (killed.set(), threading.Event().wait()))
        until(lambda: team._watchdog.activity().seconds > 0.5, "the watchdog to tick on", seconds=60)

    monkeypatch.setattr(timeouts, "hang_in_library", 0.1)
    monkeypatch.setattr("rdzv.health.verdict.SLACK", 0)
    killed = threading.Event()
    with rdzv.Team(torch.nn.Linear(1, 1), rdzv.Settings(steps=1, directory=tmp_path), torch.device("cpu")) as team:
        team.work(job)
    assert killed.is_set()
    assert "longer than usual" not in capsys.readouterr().err
