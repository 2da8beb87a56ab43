"""A short chaos run, with the faults that test_real_faults.py leaves out, and proof that the checker can fail."""

import random

import pytest

from rdzv.data.order import Order
from tests.chaos.round import play
from tests.workload import checker
from tests.workload.job import Job


@pytest.mark.slow
def test_a_short_chaos_run(lan):
    faults = ["die_in_reduction", "die_in_evaluation", "die_in_save", "die_in_regroup", "die_in_heal", "two_at_once"]
    random.Random(1).shuffle(faults)
    play(lan, faults, seed=1, slowdown=3)


def test_the_checker_passes_a_clean_run_and_fails_one_that_dropped_a_micro_batch(train_here, tmp_path, monkeypatch):
    job = Job()
    train_here(*job.overrides(), "run=clean")
    checker.check(tmp_path / "outputs/runs/clean", job)

    pieces = Order.pieces
    monkeypatch.setattr(Order, "pieces", lambda order, step: pieces(order, step)[: -1 if step == 17 else None])
    train_here(*job.overrides(), "run=faulty")
    for check in (checker.check_weights, checker.check_curve):
        with pytest.raises(AssertionError):
            check(tmp_path / "outputs/runs/faulty", job)
