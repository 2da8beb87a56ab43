"""What a step leaves out to save the host's time must not change its result. bench/overhead.py measures the gain."""

import io
import random
from functools import cache

import numpy as np
import pytest
import torch
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset, default_collate

import rdzv
from rdzv.data import reading
from rdzv.formats.event_frames import framed
from rdzv.group.base import Alone
from rdzv.sync.base import Totals
from rdzv.sync.buckets import Buckets, full_width
from rdzv.sync.buffers import BufferBackup
from rdzv.sync.summing import Summing
from train.optimizers.updater import gradient_norm
from train.preparation.training_mode import TrainingMode

ORDER = rdzv.Order(samples=160, global_batch=16, micro_batch=16, seed=3)
STEPS = range(1, 11)
LATE_SAMPLE = ORDER.pieces(8)[0].indices[5]


def forked():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(()).item()


def restored():
    state, value = random.getstate(), random.random()
    random.setstate(state)
    return value


DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "random": random.random,
    "numpy": np.random.randn,
    "a whole turn of the state": lambda: np.random.randint(2**32, size=624, dtype=np.uint32)[0].item(),
    "named generator": lambda: torch.rand((), generator=torch.default_generator).item(),
    "initial_seed": torch.initial_seed,
    "the generator's seed": lambda: torch.default_generator.initial_seed(),
    "numpy's state": lambda: np.random.get_state()[1][0].item(),
    "fork_rng": forked,
    "setstate": restored,
}


class Samples:
    def __init__(self, draw=None, drawing=()):
        self.draw, self.drawing, self.reads = draw, drawing, 0

    def __getitem__(self, index):
        self.reads += 1
        return float(self.draw() if index in self.drawing else index)


def loaded(dataset, **options):
    loader = rdzv.Loader(dataset, ORDER, **options)
    return [batch for step in STEPS for batch, _, _ in loader.batches(step, rdzv.Share())]


def seeded_one_by_one(dataset, collate=default_collate):
    def sample(piece, position, index):
        rdzv.reseed(*piece.place, position)
        return dataset[index]

    pieces = [piece for step in STEPS for piece in ORDER.pieces(step)]
    return [collate([sample(each, *at) for at in zip(each.positions, each.indices, strict=True)]) for each in pieces]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_stride=True)


@pytest.fixture(autouse=True)
def no_read_counts_as_slow(monkeypatch):
    monkeypatch.setattr(reading, "SLOW_READ_SECONDS", 3600)


@pytest.mark.parametrize("drawing", [range(160), [LATE_SAMPLE]], ids=["always", "rarely"])
@pytest.mark.parametrize("draw", DRAWS)
def test_a_sample_gets_its_own_random_numbers_however_it_draws_them(draw, drawing):
    assert_same(loaded(Samples(DRAWS[draw], drawing)), seeded_one_by_one(Samples(DRAWS[draw], drawing)))
    assert isinstance(torch.default_generator, torch.Generator)


@pytest.mark.parametrize("module", [torch, torch.random])
def test_a_dataset_may_keep_the_generator(module):
    kept = cache(lambda: module.default_generator)
    dataset = Samples(lambda: torch.rand((), generator=kept()).item(), range(160))
    assert_same(loaded(dataset), seeded_one_by_one(dataset))


def test_collate_draws_from_the_last_samples_seed():
    def collate(samples):
        return torch.tensor(samples) + torch.rand(()) + random.random() + np.random.rand()

    assert_same(loaded(Samples(), collate=collate), seeded_one_by_one(Samples(), collate))


@pytest.mark.parametrize(
    ("drawing", "is_slow", "reads", "seeded"),
    [
        ((), False, 160, 4 * 2),
        (range(160), False, 160, 159),
        ([LATE_SAMPLE], False, 176, 8 + 48),
        ([LATE_SAMPLE], True, 160, 96),
    ],
)
def test_only_a_fast_dataset_that_draws_late_has_one_micro_batch_read_twice(
    monkeypatch, drawing, is_slow, reads, seeded
):
    places = []
    monkeypatch.setattr(reading, "SLOW_READ_SECONDS", -1 if is_slow else 3600)
    monkeypatch.setattr(reading, "reseed", lambda *place: places.append(place))
    loaded(dataset := Samples(random.random, drawing))
    assert dataset.reads == reads
    assert len(places) <= seeded


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_tensor_dataset_gives_the_batches_that_stacking_would(layout, dtype):
    pictures = torch.randn(160, 3, 2, 2).contiguous(memory_format=layout)
    dataset = TensorDataset(pictures, torch.arange(160).to(dtype))
    assert_same(loaded(dataset), seeded_one_by_one(dataset))


def test_training_mode_comes_back_and_a_modules_own_train_is_always_called():
    class Counting(nn.Identity):
        calls = 0

        def train(self, mode=True):
            self.calls += 1
            return super().train(mode)

    mode, plain, own = TrainingMode(), nn.Sequential(nn.Dropout()), nn.Sequential(Counting())
    mode.ensure(plain)
    plain[0].eval()
    mode.ensure(plain)
    assert plain[0].training
    for _ in range(3):
        mode.ensure(own)
    assert own[0].calls == 3


def test_the_gradient_norm_is_torchs_to_the_bit():
    model = nn.Sequential(nn.Linear(9, 70), nn.Linear(70, 3))
    model(torch.randn(4, 9)).square().sum().backward()
    assert_same(gradient_norm(model.parameters()), nn.utils.clip_grad_norm_(model.parameters(), 1))


def test_events_are_framed_as_by_tensorboard():
    events, written = [random.randbytes(random.choice([40, 41])) for _ in range(200)] + [b"alone"], io.BytesIO()
    for event in events:
        RecordWriter(written).write(event)
    assert b"".join(framed(events)) == written.getvalue()


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.count += 1
        return operation(*arguments, **options or {})


def test_backing_up_buffers_and_summing_gradients_take_no_operation_for_each_tensor():
    def operations(layers):
        model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(layers)))
        backup, parameters = BufferBackup(model, {}), list(model.parameters())
        summing = Summing(parameters, 1, Buckets(Alone(), parameters, full_width))
        backup.remember()
        model(torch.randn(4, 2)).sum().backward()
        with Operations() as seen:
            backup.remember()
            summing.send()
            summing.finish(Totals(4, 4, [True] * len(parameters)))
        return seen.count

    assert operations(20) == operations(1) > 0


def test_a_backup_follows_buffers_that_are_replaced_or_registered_between_steps():
    model = nn.BatchNorm1d(2)
    backup = BufferBackup(model, {})
    backup.remember()
    model.running_mean = torch.full([2], 5.0)
    backup.remember()
    assert backup.before["running_mean"].tolist() == [5, 5]
    model.register_buffer("new", torch.ones(3))
    model.running_var.data = torch.ones(2, dtype=torch.float64) / 3
    backup.remember()
    for buffer in model.buffers():
        buffer.zero_()
    backup.roll_back()
    assert (model.running_mean[0], model.new[0], model.running_var[0].item()) == (5, 1, 1 / 3)


def test_a_backup_that_was_first_made_in_inference_mode_serves_a_training_step():
    model = nn.BatchNorm1d(2)
    backup = BufferBackup(model, {})
    with torch.inference_mode():
        backup.remember()
    model.running_mean += 1
    backup.remember()
    model(torch.randn(4, 2))
    backup.roll_back()
    assert model.running_mean.tolist() == [1, 1]
