"""Which nodes train, and what a spare is told, as functions of the measurements. bench/standby.py checks them live."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from random import Random

import pytest

from rdzv.membership.records import Link, Speed
from rdzv.sync.speed.excess import Excess
from rdzv.sync.speed.forecast import Forecast, Node
from rdzv.sync.speed.selection import choose, holds_later_state
from rdzv.sync.speed.standby_reason import explain
from rdzv.sync.traffic import Traffic

LONG = 10**6


def cluster(*pcs, millions=10, training="", pieces=8, step=0, measured=None, relayed="", excess=None):
    """A PC is its seconds for a batch and its Mbit/s. They are called a, b, c and so on."""
    named = dict(zip("abcdefghijkl", pcs, strict=False))
    nodes = []
    for name, (seconds, mbit) in named.items():
        links = {
            other: Link(bytes_per_second=min(mbit, theirs) / 8e-6, is_relayed=bool({name, other} & set(relayed)))
            for other, (_, theirs) in named.items()
            if other < name
        }
        speed = Speed(
            batch_seconds=seconds,
            pieces=pieces,
            step=step * (name in training),
            state_bytes=12 * millions * 10**6,
            links=links,
            excess_seconds=(excess or {}).get(name, 0),
        )
        nodes.append(Node(name, name, (speed,), name in training))
    return Forecast(nodes, Traffic(4e6 * millions, overlaps_backward=True), measured)


def chosen(forecast, fewest=1, steps_left=LONG):
    return "".join(node.id for node in choose(forecast, fewest, steps_left))


@pytest.mark.parametrize(
    ("forecast", "expected"),
    [
        (cluster((0.4, 100), (0.4, 100)), "a"),
        (cluster((0.8, 100), (0.4, 100)), "b"),
        (cluster((4, 1000), (4, 1000)), "ab"),
        (cluster((4, 100), (4, 1000), (4, 1000)), "bc"),
        (cluster((1, 1000), (20, 1000), millions=0), "a"),
        (cluster((1, 1000), (1, 1000), millions=0, pieces=1), "a"),
        (cluster((1, 1000), (1, 1000)), "ab"),
        (cluster((1, 1000), (1, 1000), relayed="b"), "a"),
        (cluster(*[(40, 1000), (40, 10)] * 6, pieces=64), "acegik"),
    ],
)
def test_the_fastest_subset_starts(forecast, expected):
    assert chosen(forecast) == expected


def test_the_minimum_of_nodes_is_made_up_of_the_best():
    assert chosen(cluster((0.4, 10), (0.4, 100), (0.4, 100)), fewest=2) == "bc"


def test_a_newcomer_must_earn_its_heal_back_in_the_steps_that_are_left():
    forecast = cluster((10, 100), (10, 100), training="a", step=50)
    assert forecast.heal_seconds(forecast.nodes) == pytest.approx(9.6)
    assert (chosen(forecast, steps_left=4), chosen(forecast, steps_left=10)) == ("a", "ab")
    assert "would not make up for the 9.6 s" in explain(forecast, forecast.nodes[1], forecast.training, {})


def test_only_a_much_faster_node_takes_over():
    assert [chosen(cluster((0.4, 10), (seconds, 10), training="a", step=50)) for seconds in (0.37, 0.3)] == ["a", "b"]


def test_what_was_measured_counts_for_more_than_the_forecast():
    pair, three = [(4, 1000)] * 2, [(4, 1000)] * 3
    assert chosen(cluster(*pair, training="ab", measured=4.5)) == "a"
    assert chosen(cluster((0.4, 100), (0.4, 100), training="ab", measured=0.3)) == "ab"
    assert chosen(cluster(*three, training="abc", measured=3)) == "abc", "two of them would miss their forecast too"


def test_a_node_that_is_far_ahead_hands_its_state_over():
    def joins(steps_ahead):
        forecast = cluster((0.4, 100), (1, 100))
        slow = forecast.nodes[1]
        ahead = replace(slow, workers=(slow.workers[0].model_copy(update={"step": steps_ahead}),))
        forecast = replace(forecast, nodes=[forecast.nodes[0], ahead])
        return holds_later_state(forecast, ahead, forecast.nodes[:1], doubt_seconds=0)

    assert [joins(steps) for steps in (0, 20, 30)] == [False, False, True]


def changes_in_an_hour(true_seconds_together, noise, has_memory=True):
    """Two equal PCs, whose forecast together is 0.5 s against 1 s alone. They are timed anew every five seconds."""
    random, memories, history = Random(0), {"a": Excess(), "b": Excess()}, ["a"]
    for now in range(0, 3600, 5):
        training = history[-1]
        measured = (true_seconds_together if training == "ab" else 1) * random.gauss(1, noise)
        pcs = [(random.gauss(1, noise), 1000) for _ in memories]
        now_seen = partial(cluster, *pcs, millions=0, training=training, measured=measured, step=1)
        for name, excess in memories.items():
            if name in training:
                excess.while_training(now_seen())
            else:
                excess.while_spare(now_seen(), now)
        history.append(chosen(now_seen(excess={name: each.seconds for name, each in memories.items() if has_memory})))
    return sum(before != after for before, after in pairwise(history))


def test_a_node_whose_forecast_was_wrong_is_tried_ever_more_rarely():
    assert changes_in_an_hour(1.3, noise=0.01) <= 8
    assert changes_in_an_hour(1.3, noise=0.01, has_memory=False) > 500
    assert changes_in_an_hour(1, noise=0.005) <= 3


def test_a_spare_is_told_why_and_what_would_put_it_to_use():
    def told(forecast, **modes):
        return explain(forecast, forecast.nodes[1], forecast.nodes[:1], modes)

    modes = {"half": Traffic(2e7, True), "stream": Traffic(0, False, 0, 1e5)}
    assert told(cluster((0.4, 100), (0.4, 100)), **modes) == (
        "b is on standby: a step takes 400 ms without it, and 3.4 s with it. "
        "The link carries 100 Mbit/s, with a round trip of 0.0 ms. "
        "To put it to use (see docs/speed.md): sync=stream (2.0 times as fast). "
        "With trainer.standby=off it trains anyway."
    )
    assert "sync=half (1.3 times" in told(cluster((1, 450), (1, 450)), half=modes["half"])
    assert "trainer.global_batch 8 times as large (1.7" in told(cluster((0.5, 1000), (0.5, 1000)))
    one_piece = told(cluster((1, 1000), (1, 1000), millions=0, pieces=1))
    assert (
        "too little of the batch. To put it to use (see docs/speed.md): trainer.micro_batch 2 times smaller (2.0"
        in one_piece
    )
    assert "No setting would make it pay." in told(cluster((1, 1000), (50, 1000), millions=0))


def test_links_that_were_timed_under_load_still_show_which_node_to_leave_out():
    forecast = cluster((1.2, 5), (1.2, 1000), (1.2, 1000), millions=3, training="abc", measured=5)
    assert forecast.is_far_off
    assert chosen(forecast) == "bc"


def test_a_link_that_has_recovered_ends_the_memory_of_a_wrong_forecast():
    excess = Excess()
    excess.while_training(cluster((1, 30), (1, 30), training="ab", measured=20))
    remembered = []
    for now, mbit in [(0, 30), (60, 60), (120, 1000)]:
        excess.while_spare(cluster((1, mbit), (1, mbit), training="a"), now)
        remembered.append(excess.seconds > 5)
    assert remembered == [True, True, False]


def test_a_link_that_could_not_be_timed_is_not_given_a_speed():
    forecast = cluster((1, 1000), (1, 8e-6))
    told = explain(forecast, forecast.nodes[1], forecast.nodes[:1], {})
    assert "could not be timed" in told and "Mbit/s" not in told
