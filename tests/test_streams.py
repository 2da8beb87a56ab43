"""Iterable datasets: each sample once, whatever the faults."""

import copy
from itertools import count, islice
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import rdzv
from tests.in_process.trainers import TrainerNode, case, make_trainer, through_faults, trainer_run
from tests.workload.checker import newest
from tests.workload.ordinary import Regression, assert_ends_as, plain_loop, table
from train.preparation import run_setup

RUN = Path("outputs/runs/it")


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __iter__(self):
        for row in self.rows:
            self.reads += 1
            yield row


class Resumable(Rows):
    """It goes on from its position, and sets that back at the end."""

    position = 0

    def __iter__(self):
        while self.position < len(self.rows):
            self.position, self.reads = self.position + 1, self.reads + 1
            yield self.rows[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class ResumableOnce(Resumable):
    """Only the first iteration after a load starts in the middle."""

    start = 0

    def __iter__(self):
        first, self.start = self.start, 0
        for index in range(first, len(self.rows)):
            self.position = index + 1
            yield self.rows[index]

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


class Shuffling(Rows):
    def __iter__(self):
        return (self.rows[index] + torch.rand(()) for index in torch.randperm(len(self.rows)))


class Streamed(Regression):
    def __init__(self, kind="Rows", nan=()):
        self.kind, self.nan = globals()[kind], list(nan)

    def build_data(self):
        training, validation = super().build_data()
        training.tensors[0][self.nan] = torch.nan
        return self.kind(training), Rows(validation)


def plain_batches(stream, size, steps):
    def epochs():
        for epoch in count():
            getattr(stream, "set_epoch", int)(epoch)
            yield from DataLoader(stream, size)

    return list(islice(epochs(), steps))


def plain_model():
    *_, model = plain_loop(Regression(), plain_batches(Rows(Regression().build_data()[0]), 32, 12))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Rows", "Resumable"])
def test_a_stream_ends_as_a_plain_loop_does_and_one_with_a_state_is_not_replayed(tmp_path, kind):
    run = through_faults(tmp_path, [*case(Streamed), f"+task.kind={kind}"], stop_at=9)
    assert_ends_as(run.mac.run_folder, model := plain_model())
    expected = Regression().loss(model, Regression().build_data()[1].tensors)[0].item()
    assert newest(run.mac.run_folder)[0].position.validation["loss"] == pytest.approx(expected, abs=1e-9)
    reads = run.nodes["d"].trainer.setup.loader._stream._dataset.reads
    assert reads == (364 if kind == "Rows" else 32 + 32 + 22 + 64)  # step 1, and steps 9 to 12


def read(loader, step):
    return torch.cat([batch for batch, _, _ in loader.batches(step, rdzv.Share())]).tolist()


def assert_resumes_at_every_step(make_stream, steps=10, **options):
    straight = rdzv.StreamLoader(make_stream(), 4, 2, seed=0, **options)
    expected, states = [], []
    for step in range(1, steps + 1):
        expected.append(read(straight, step))
        states.append(copy.deepcopy(straight.state_dict()))
    for done, state in enumerate(states[:-1], 1):
        resumed = rdzv.StreamLoader(make_stream(), 4, 2, seed=0, **options)
        resumed.load_state_dict(state)
        assert [read(resumed, step) for step in range(done + 1, steps + 1)] == expected[done:]
        straight.load_state_dict(state)  # a sharded model goes back to its checkpoint
        assert read(straight, done + 1) == expected[done]
    return expected


@pytest.mark.parametrize("rows", [3, 12, 14])
@pytest.mark.parametrize("kind", [Rows, Resumable, ResumableOnce, Shuffling])
def test_a_stream_resumes_at_any_step_of_any_epoch(kind, rows, capsys):
    found = assert_resumes_at_every_step(lambda: kind(torch.arange(rows)))
    assert "Replaying" not in capsys.readouterr().err
    if kind is not Shuffling:
        assert found == [batch.tolist() for batch in plain_batches(kind(torch.arange(rows)), 4, 10)]


@pytest.mark.slow
@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_streaming_dataset_of_hugging_face_loses_no_sample_in_its_shuffle_buffer(is_shuffled, capsys):
    import datasets

    def make_stream():
        stream = datasets.Dataset.from_dict({"n": range(18)}).to_iterable_dataset(3).map(lambda row: {"m": -row["n"]})
        return stream.shuffle(seed=1, buffer_size=5) if is_shuffled else stream

    found = assert_resumes_at_every_step(make_stream, collate=lambda rows: torch.tensor([row.pop("n") for row in rows]))
    assert found == [batch["n"].tolist() for batch in plain_batches(make_stream(), 4, 10)]
    assert ("Replaying the stream" in capsys.readouterr().err) == is_shuffled


def test_a_sharded_model_resumes_a_stream(train_here):
    train_here(*case(Streamed), "+task.kind=Resumable", "parallel=fsdp", "trainer.steps=7", "run=it")
    train_here(*case(Streamed), "+task.kind=Resumable", "parallel=pipeline", "run=it")
    assert_ends_as(RUN, plain_model())


def test_a_nan_row_of_a_stream_counts_once_however_many_epochs_meet_it(train_here):
    output = train_here(*case(Streamed), "+task.nan=[7]", "trainer.skip_bad_samples=1", "run=it")
    assert output.count("Skipping training sample 7 ") == 1
    whole = plain_batches(Streamed(nan=[7]).build_data()[0], 32, 12)
    *_, model = plain_loop(Regression(), ([each[~x[:, 0].isnan()] for each in (x, y)] for x, y in whole))
    assert_ends_as(RUN, model)


class Given(Regression):
    def build_data(self):
        return self.data


@pytest.mark.parametrize(
    ("make_data", "setting", "message"),
    [
        (lambda: (Rows(table(9, 1)), None), "trainer.steps=null", "trainer.steps=null: a stream has no epochs"),
        (lambda: (Rows([]), None), "seed=0", "The stream Rows has no samples"),
        (lambda: (Rows(iter(table(40, 1))), None), "seed=0", "ended after step 2.*trainer.steps=2"),
        (lambda: (table(9, 1), Rows(count())), "seed=0", "validation stream .* goes on after 51 samples"),
        (lambda: (DataLoader(table(9, 1)), None), "seed=0", "not DataLoaders"),
    ],
)
def test_a_stream_that_cannot_work_is_explained(train_here, monkeypatch, make_data, setting, message):
    monkeypatch.setattr(Given, "data", make_data(), raising=False)
    monkeypatch.setattr(run_setup, "MOST_STREAMED_FOR_VALIDATION", 50)
    with pytest.raises(rdzv.RdzvError, match=message):
        train_here(*case(Given), setting)


def test_a_stream_with_a_length_has_epochs(monkeypatch):
    monkeypatch.setattr(Rows, "__len__", lambda self: len(self.rows), raising=False)
    assert make_trainer([*case(Streamed), "trainer.steps=null", "trainer.epochs=2"]).setup.steps == 10


@pytest.mark.slow
def test_a_pc_whose_stream_ends_sooner_is_found_out(tmp_path, monkeypatch):
    with trainer_run(tmp_path, monkeypatch) as run:
        nodes = [TrainerNode(run, name, case(Streamed)) for name in "ab"]
        stream = nodes[1].trainer.setup.loader._stream
        stream._iterator = islice(stream._iterator, 48)
        for node in [each.start() for each in nodes]:
            with pytest.raises(
                rdzv.RdzvError, match="streams differ: step 3 ends at sample 79 of epoch 1 or at sample 95"
            ):
                node.wait()


def test_a_stream_that_cannot_go_back_says_so():
    loader = rdzv.StreamLoader(count(), 4, 2, seed=0)
    assert read(loader, 3) == [8, 9, 10, 11]
    with pytest.raises(rdzv.RdzvError, match="now gives other samples"):
        read(loader, 2)
