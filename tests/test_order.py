"""Properties of the data order, of the workers' shares, and of the schedules."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rdzv import Loader, Order, RdzvError
from rdzv.sync.speed.balance import Pace, Share
from train.schedules import Constant, Cosine

PINNED = [7, 4, 3, 1, 6, 2, 0, 5]  # a resumed run depends on it
orders = st.builds(Order, st.integers(1, 200), st.integers(1, 50), st.integers(1, 60), st.integers(-5, 2**70))


def samples(order, step):
    return [index for piece in order.pieces(step) for index in piece.indices]


@given(orders, st.integers(0, 3))
def test_every_epoch_uses_every_sample_once(order, epoch):
    steps = range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1)
    batches = [samples(order, step) for step in steps]
    assert sorted(index for batch in batches for index in batch) == list(range(order.samples))
    assert all(len(batch) == order.global_batch for batch in batches[:-1])
    assert [len(batch) for batch in batches] == [order.samples_in(step) for step in steps]


@given(orders, st.integers(1, 100), st.integers(1, 60))
def test_the_micro_batch_size_only_cuts_the_batch(order, step, micro_batch):
    other = Order(order.samples, order.global_batch, micro_batch, order.seed)
    assert samples(other, step) == samples(order, step)
    *sizes, last = [len(piece.indices) for piece in other.pieces(step)]
    assert set(sizes) <= {micro_batch}
    assert last <= micro_batch + 1
    assert last > 1 or not sizes or micro_batch == 1


def test_the_order_changes_with_seed_and_epoch_but_never_between_releases():
    order = Order(8, 8, 8, seed=0)
    assert samples(order, 1) == PINNED
    assert PINNED not in (samples(order, 2), samples(Order(8, 8, 8, seed=1), 1))


class Noise(list):
    def __getitem__(self, index):
        return torch.rand(2)


def test_workers_together_load_what_one_would_with_the_same_random_numbers():
    def load(share):
        order = Order(20, 10, 4, seed=0)
        loader = Loader(Noise(range(20)), order, batch_weight=torch.numel, float_dtype=torch.float64)
        batches = loader.batches(2, share)
        return [(batch.tolist(), batch.dtype, weight, float(torch.rand(()))) for batch, weight, _ in batches]

    first, second = (load(Share(rank, (Pace(1), Pace(1)))) for rank in range(2))
    assert first + second == load(Share())
    assert [each[1:3] for each in first + second] == [(torch.float64, 8), (torch.float64, 8), (torch.float64, 4)]


def test_schedules_warm_up_and_decay():
    assert [Constant(2)(step, 4) for step in (1, 2, 3)] == [0.5, 1, 1]
    assert [Cosine(2, 0.2)(step, 4) for step in (1, 2, 3, 4)] == pytest.approx([0.5, 1, 1, 0.6])
    assert Cosine(10)(3, 3) == 0.3


def test_every_evaluation_takes_all_samples_in_order_with_the_same_random_numbers():
    loader = Loader(Noise(range(5)), order := Order.for_validation(5, 3, seed=0))
    assert [piece.indices for piece in order.pieces(7)] == [[0, 1, 2], [3, 4]]
    first, later = ([batch for batch, _, _ in loader.batches(number, Share())] for number in (1, 7))
    torch.testing.assert_close(first, later, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Order(0, 4, 2, 0), "samples is 0"),
        (lambda: Order(8, 4, 0, 0), "micro_batch is 0"),
        (lambda: Order([1, 2], 4, 2, 0), "samples is a list"),
        (lambda: Loader(range(9), Order(8, 4, 2, 0)), "has 9 samples, but its Order has 8"),
    ],
)
def test_an_order_that_does_not_fit_is_refused(make, message):
    with pytest.raises(RdzvError, match=message):
        make()


@given(orders, st.integers(1, 9), st.randoms())
def test_lengths_regroup_a_steps_samples_and_change_neither_them_nor_their_seeds(order, step, draw):
    lengths = [draw.randint(1, 500) for _ in range(order.samples)]
    grouped = replace(order, lengths=lengths)
    assert sorted(samples(grouped, step)) == sorted(samples(order, step))
    in_place = [index for piece in sorted(grouped.pieces(step), key=lambda each: each.first) for index in piece.indices]
    assert [lengths[index] for index in in_place] == sorted((lengths[index] for index in in_place), reverse=True)
    assert in_place == samples(replace(grouped, micro_batch=order.global_batch), step)


def test_two_workers_get_equal_work_from_micro_batches_of_unequal_lengths():
    order = Order(64, 64, 4, seed=0, lengths=range(1, 65))
    costs = [max(piece.indices) + 1 for piece in order.pieces(1)]
    assert sum(costs[:8]) == sum(costs[8:])
    with pytest.raises(RdzvError, match="64 samples, but 1 lengths"):
        replace(order, lengths=[5])
