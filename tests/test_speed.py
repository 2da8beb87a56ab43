"""Shares by speed, and what the user is told. bench/speed.py measures what they gain."""

import re
from itertools import pairwise, product
from random import Random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rdzv
from rdzv.data.bad_samples import BadSamples
from rdzv.data.base_loader import Loading
from rdzv.data.loader import Loader
from rdzv.data.order import Order
from rdzv.group.base import Alone
from rdzv.sync import modes
from rdzv.sync.speed import advice
from rdzv.sync.speed.balance import Balance, Pace, Stopwatch, allocate, step_seconds
from rdzv.sync.speed.profile import Profile, Spent
from rdzv.sync.speed.reporter import Reporter
from tests.harness.lab import MAIN
from tests.workload.checker import check, curves
from tests.workload.job import Job

EARLY_VERDICT = f"""
import runpy
from rdzv.sync.speed import reporter
reporter.VERDICT_SECONDS = reporter.POINT_SECONDS = 1
runpy.run_path({str(MAIN)!r}, run_name="__main__")
"""
PACES = st.lists(st.builds(Pace, st.floats(0.01, 9), st.floats(0, 3), st.just(False)), min_size=1, max_size=3).map(
    tuple
)


@given(PACES, st.integers(0, 7))
def test_shares_cover_each_piece_once_and_none_would_end_the_step_sooner(paces, pieces):
    assert [index for rank in range(len(paces)) for index in rdzv.Share(rank, paces)(pieces)] == list(range(pieces))
    others = [counts for counts in product(range(pieces + 1), repeat=len(paces)) if sum(counts) == pieces]
    assert step_seconds(paces, allocate(paces, pieces)) == min(step_seconds(paces, counts) for counts in others)


def simulate(seconds_at, steps, pieces=14, noise=0.0):
    """Each step's counts, and its length."""
    random, watches = Random(0), [Stopwatch() for _ in seconds_at(0)]
    balances = [Balance(rank, [watch.pace for watch in watches]) for rank in range(len(watches))]
    for step in range(steps):
        counts = [len(balance.share(False)(pieces)) for balance in balances]
        taken = [count * each * random.gauss(1, noise) for count, each in zip(counts, seconds_at(step), strict=True)]
        for watch, count, seconds in zip(watches, counts, taken, strict=True):
            watch.computed(count, seconds)
        for balance in balances:
            balance.observe([watch.pace for watch in watches], pieces)
        for watch, count in zip(watches, counts, strict=True):
            watch.idled(0 if count else max(taken))
        yield tuple(counts), max(taken)


def test_shares_follow_a_game_within_three_steps_and_ignore_a_hiccup_and_a_slow_first_step():
    def seconds_at(step):
        return [4, 2, {0: 500, 10: 9}.get(step, 4 if 20 <= step < 30 else 1)]

    counts = [each for each, _ in simulate(seconds_at, 40)]
    assert counts[1][2] == 1, "a slow first step must not leave a worker idle"
    assert set(counts[2:22]) == set(counts[33:]) == {(2, 4, 8)}
    assert len(set(counts[23:30])) == 1
    assert counts[23][2] <= 4


def test_shares_follow_the_speeds_from_the_second_step():
    assert [each for each, _ in simulate(lambda _: [4, 2, 1], 4, pieces=42)] == [(14, 14, 14), *[(6, 12, 24)] * 3]


def test_shares_from_one_odd_time_at_the_start_do_not_stick():
    counts = [each for each, _ in simulate(lambda step: [1, 1.25 if step == 1 else 1], 4, pieces=18)]
    assert counts[2:] == [(10, 8), (9, 9)]


def test_shares_do_not_flap_in_noise():
    counts = [each for each, _ in simulate(lambda _: [1, 1], 300, pieces=15, noise=0.05)]
    assert sum(before != after for before, after in pairwise(counts[3:])) <= 4


def test_a_worker_too_slow_for_one_piece_costs_little_and_is_noticed_when_it_recovers():
    steps = list(simulate(lambda step: [1, 40 if step < 1000 else 1], 1200))
    assert sum(seconds for _, seconds in steps[2:1000]) < 1.02 * 998 * 14
    assert steps[-1][0] == (7, 7)


def test_a_machine_that_slept_through_a_failed_step_is_not_taken_for_slow():
    watch = Stopwatch()
    for seconds in (9, 3600):
        watch.computed(1, seconds)
    watch.disregard()
    assert watch.pace.wants_trial


def test_the_advice_names_what_would_help():
    def advise(paces, spent, links=(), round_trip=0):
        profile = Profile(["big", "small", "far"][: len(paces)], "123"[: len(paces)], paces, [spent])
        assert not advice.is_good(profile)
        text = advice.advice(
            profile, "exact", advice.Costs(0.01, 0.1, 20, 9, round_trip), dict(zip("123", links, strict=False))
        )
        lines = re.findall(r"  ([^,\n]*).*: (\S+) times", text)
        return advice.verdict(profile), {change: float(gain) for change, gain in lines}

    verdict, gains = advise([Pace(0.5)] * 2, [Spent(2, compute=1, exchange=4)] * 2)
    assert "not worth it as it is: it runs at 0.40 times the speed of big alone, of a possible 2.00" in verdict
    assert gains == pytest.approx(
        {
            "sync=half": 5 / 3,
            "sync=powersgd": 5 / 1.14,
            "sync=diloco": 5 / 1.11,
            "sync=stream": 5 / 1.1,
            "trainer.global_batch 16 times as large": 4,
            "big alone": 2.5,
        },
        abs=0.01,
    )
    _, gains = advise([Pace(1), Pace(1.5)], [Spent(1, compute=1), Spent(0, exchange=1)])
    assert gains["trainer.micro_batch half as large"] == 1.33
    assert "sync=half" not in gains
    _, gains = advise([Pace(0.5)] * 2, [Spent(2, compute=1, exchange=4)] * 2, round_trip=3.9)
    assert [change for change in gains if "sync=" in change] == ["sync=stream"], "no other mode saves a round trip"
    _, gains = advise([Pace(0.5), Pace(1), Pace(0.5)], [Spent(2, compute=1, exchange=4)] * 3, links=[10, 10, 1])
    assert gains["leaving far out"] == pytest.approx(5 / (2 + 0.3), abs=0.01)


def reports(capsys, exchanges, **sync):
    """What two workers called `pc` print, by step, and what they plot. A step computes for 1 s and then exchanges."""
    model, plotted, printed = torch.nn.Linear(200, 200), {}, {}
    mode = modes.choose({each: name for name, each in model.named_parameters()}, rdzv.Sync(**sync))
    reporter = Reporter(["pc", "pc"], ["1", "2"], mode, plotted.__setitem__)
    for step, exchange in enumerate(exchanges, 1):
        reporter.add(step, [Spent(2, compute=1, exchange=exchange)] * 2, [Pace(0.5)] * 2)
        reporter.report(Alone())
        if text := capsys.readouterr().err:
            printed[step] = text
    return printed, plotted


def test_the_verdict_comes_once_the_shares_have_settled_and_again_only_when_the_speed_changes(capsys):
    printed, plotted = reports(capsys, [9] + [0] * 19 + [0.1] * 8 + [3] * 9)
    assert list(printed) == [12, 31]
    assert "is worth it: it runs at 2.00 times" in printed[12]
    assert "What to expect" not in printed[12]
    assert re.search(r"(?s)is not worth it as it is: it runs at 0\.50 times.*sync=half", printed[31])
    assert plotted["cluster/speedup"] == 0.5
    assert plotted["sync_seconds/pc"] == plotted["sync_seconds/pc #2"] == 3


def test_a_warm_up_gets_a_forecast_and_the_steps_after_it_a_verdict_of_their_own(capsys):
    printed, _ = reports(capsys, [3] * 10 + [0] * 8, mode="powersgd", warmup_steps=10)
    assert list(printed) == [7, 18]
    assert re.match(r"The exact warm-up runs at 0\.50 times .* After step 10, expect 1\.", printed[7])
    assert "is worth it: it runs at 2.00 times" in printed[18]


@pytest.mark.slow
def test_the_loader_keeps_fetching_ahead_through_changes_of_share_repeats_and_jumps(monkeypatch):
    order = Order(1000, 12, 2, seed=0)
    loader = Loader(torch.arange(1000), order, workers=1)
    even, more, none = (rdzv.Share(1, (Pace(1), Pace(each))) for each in (1, 0.5, 99))
    script = [
        (1, even),
        (2, even),
        (3, more),
        (4, more),
        (5, more),
        (5, more),
        (6, none),
        (7, even),
        (30, even),
        (31, even),
    ]
    loader.start()
    take, missed = loader._fetched, []
    monkeypatch.setattr(loader, "_fetched", lambda slot, *rest: take(slot, *rest) or missed.append(slot))
    for number, share in script:
        step = SimpleNamespace(number=number, share=share, is_evaluation=False, loading=Loading(BadSamples(0)))
        batches = [(batch.tolist(), is_last) for batch, _, is_last in loader.micro_batches(step)]
        assert batches == [(order.pieces(number)[index].indices, index == 5) for index in share(6)]
    assert missed == [(3, 2), (5, 2), (5, 3), (5, 4), (5, 5)]


@pytest.mark.slow
def test_a_faster_node_takes_more_and_the_user_is_told_and_the_result_is_the_same(lan):
    lan.serve()
    job = Job(steps=40, global_batch=50, micro_batch=5, eval_every=20)
    for name, drag in {"fast": 0.03, "slow": 0.12}.items():
        (lan.machine(name).folder / "drag").write_text(str(drag))
        (lan.machine(name).folder / "early_verdict.py").write_text(EARLY_VERDICT)
    nodes = [lan.machine(name).torchrun("early_verdict.py", *job.overrides(), nnodes=2) for name in ("fast", "slow")]
    told = nodes[0].expect(r"(?s)The cluster is .* times the speed of fast alone.*?sync\n(.*?ms\n.*?ms\n)")[1]
    pieces = {line.split()[0]: float(line.split()[1].rstrip("%")) for line in told.splitlines()}
    assert pieces["fast"] > pieces["slow"]
    for name in ("fast", "slow"):
        (lan.machine(name).folder / "drag").unlink()
    for node in nodes:
        node.wait()
    check(lan.mac.run_folder(), job)
    tags = {f"{kind}_seconds/{name}" for kind in ("compute", "wait", "sync") for name in ("fast", "slow")}
    assert {*tags, "cluster/speedup"} <= curves(lan.mac.run_folder()).keys()
