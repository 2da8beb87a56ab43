"""Reports that are more than a mean: every sample's own values, images, histograms and audio."""

import base64
import io
import wave
from contextlib import closing
from functools import partial

import numpy as np
import pydantic
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn

import rdzv
from rdzv.base.console import current_console
from rdzv.client.outbox import MetricsOutbox
from rdzv.formats import audio
from rdzv.formats.images import LONGEST_EDGE
from rdzv.formats.metrics import Batch
from rdzv.server.hub.app import MOST_REQUEST_BYTES
from rdzv.worker import per_sample
from rdzv.worker.loggable import LONGEST_TEXT, as_value
from tests.in_process import workload
from tests.in_process.hub import ThreadHub
from tests.in_process.links import this_node
from tests.in_process.run import ThreadRun
from train.reporting.hook_guard import HookGuard

PIXELS = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3) * 2
CHANNELS_FIRST = torch.from_numpy(PIXELS).permute(2, 0, 1)


def images_in(run_folder):
    events = [
        event for path in run_folder.glob("tensorboard/*tfevents*") for event in LegacyEventFileLoader(str(path)).Load()
    ]
    values = [(event.step, value) for event in events for value in event.summary.value if value.HasField("image")]
    return [
        (step, value.tag, np.asarray(Image.open(io.BytesIO(value.image.encoded_image_string))))
        for step, value in values
    ]


def log_alone(folder, value):
    with rdzv.Replica({"model": nn.Linear(1, 1)}, rdzv.Settings(steps=1, run="it", directory=folder)) as replica:
        for step in replica.steps():
            step.commit()
            replica.log("mine", value)
    return folder / "runs/it"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (CHANNELS_FIRST, PIXELS),
        ((CHANNELS_FIRST / 255).double().requires_grad_(), PIXELS),
        (PIXELS, PIXELS),
        (Image.fromarray(PIXELS), PIXELS),
        (torch.tensor([[-1, 0.5, 2, torch.nan]]).bfloat16(), [[0, 128, 255, 0]]),
        (torch.ones(1, 2, 2 * LONGEST_EDGE, dtype=torch.bool), np.full((1, LONGEST_EDGE), 255)),
    ],
    ids=["bytes", "floats", "channels last", "Pillow", "grey", "too wide"],
)
def test_an_image_reaches_the_event_file(tmp_path, value, expected):
    ((step, tag, pixels),) = images_in(log_alone(tmp_path, value))
    assert (step, tag, pixels.tolist()) == (1, "mine", np.asarray(expected).tolist())


def accumulated(run_folder):
    return EventAccumulator(str(run_folder / "tensorboard")).Reload()


@pytest.mark.parametrize("part", ["figure", "axes"])
def test_a_figure_becomes_an_image_and_is_closed(tmp_path, part):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(30, 3), facecolor="red")
    ((_, _, pixels),) = images_in(log_alone(tmp_path, figure if part == "figure" else axes))
    assert (pixels.shape[:2], pixels[0, 0, :3].tolist()) == ((150, LONGEST_EDGE), [255, 0, 0])
    assert not pyplot.fignum_exists(figure.number)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.tensor([-1, 0.5, 2, torch.nan, torch.inf]).bfloat16().requires_grad_(), (-1, 2, 3)),
        ([torch.tensor(1), torch.tensor(4)], (1, 4, 2)),
        ((1, 4), (1, 4, 2)),
        (np.ones(5, dtype=bool), (1, 1, 5)),
        (np.array([1, 1 + 2e-16]), (1, 1 + 2e-16, 2)),
    ],
    ids=["tensor", "list", "pair", "all equal", "almost equal"],
)
def test_numbers_in_one_dimension_become_a_histogram(tmp_path, value, expected):
    (event,) = accumulated(log_alone(tmp_path, value)).Histograms("mine")
    assert (event.histogram_value.min, event.histogram_value.max, sum(event.histogram_value.bucket)) == expected


@pytest.mark.parametrize(
    ("samples", "channels", "expected"),
    [
        (torch.tensor([0, 0.5, -2, torch.nan]), 1, [0, 16384, -32767, 0]),
        (torch.tensor([[[0.0, 0, 0], [1, 1, 1]]]), 2, [0, 32767] * 3),
        (np.array([[1, 2], [3, 4], [5, 6]], dtype=np.int16), 2, [1, 2, 3, 4, 5, 6]),
        (np.zeros(99), 1, [0] * 10),
    ],
    ids=["mono", "channels first", "channels last", "too long"],
)
def test_samples_with_a_rate_become_audio(tmp_path, monkeypatch, samples, channels, expected):
    monkeypatch.setattr(audio, "MOST_SAMPLES", 10)
    (event,) = accumulated(log_alone(tmp_path, (samples, 8000))).Audio("mine")
    with wave.open(io.BytesIO(event.encoded_audio_string)) as sound:
        assert (sound.getframerate(), sound.getnchannels()) == (8000, channels)
        assert np.frombuffer(sound.readframes(99), np.int16).tolist() == expected


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (torch.ones(2, 3, 8, 8), "It has the shape (2, 3, 8, 8)"),
        (None, "It is a NoneType"),
        ({"a": 1}, "It is a dict"),
        ([], "It has no finite number"),
        ((torch.ones(3, 99), 8000), "Its samples have the shape (3, 99)"),
        ((torch.ones(99), 0), "Its rate is 0"),
    ],
)
def test_what_cannot_be_logged_is_named_and_the_run_goes_on(tmp_path, capsys, monkeypatch, value, reason):
    monkeypatch.setattr(current_console.get(), "warned_at", {})
    log_alone(tmp_path, value)
    output = capsys.readouterr().err
    assert f"Cannot log `mine`, so it is left out. {reason}" in output
    assert "has finished" in output


def test_any_text_is_logged_within_a_bound(tmp_path):
    (event,) = accumulated(log_alone(tmp_path, "\udc80" + "x" * 10**6)).Tensors("mine")
    assert event.tensor_proto.string_val[0].strip() == b"?" + b"x" * (LONGEST_TEXT - 1)


def test_a_failing_hook_is_shown_in_full_once_and_only_an_rdzv_error_ends_the_run(capsys):
    def report(error):
        raise error

    guard = HookGuard("report")
    for _ in range(2):
        assert guard.call(report, KeyError("typo")) == {}
    assert guard.call(list, "ab") == {}
    output = capsys.readouterr().err
    assert [output.count(each) for each in ("report failed", "Traceback", "typo", "gave a list")] == [2, 1, 2, 1]
    with pytest.raises(rdzv.RdzvError, match="meant"):
        guard.call(report, rdzv.RdzvError("meant"))


def test_every_kind_of_value_and_a_released_outbox_pass_through_the_hub(tmp_path):
    (folder := tmp_path / "outbox").mkdir()
    (folder / "1.json").write_text('{"worker":"w","recipe":"a","points":[["old",1,0.5,1.0],["text",1,"hi",1.0]]}')
    values = {"image": PIXELS, "sound": (np.zeros(9), 8000), "histogram": [1, 2]}
    with closing(ThreadHub(tmp_path)) as hub:
        outbox = MetricsOutbox(folder, partial(hub.new_route().client.record, "it"), "w", "a")
        outbox.adopt([(tag, 2, as_value(value), 1.0) for tag, value in values.items()])
        assert outbox.wait_until_delivered(60)
        outbox.close()
    tags = accumulated(tmp_path / "runs/it").Tags()
    found = [tags[kind] for kind in ("scalars", "tensors", "images", "audio", "histograms")]
    assert found == [["old"], ["text"], ["image"], ["sound"], ["histogram"]]


def test_many_large_values_go_in_requests_that_the_hub_takes(tmp_path):
    batches, sound = [], as_value((np.zeros(2 * audio.MOST_SAMPLES), 48000))
    outbox = MetricsOutbox(tmp_path, batches.append, "w", "a")
    outbox.adopt([("mine", step, each, 1.0) for step, each in enumerate([sound] * 5 + ["x" * LONGEST_TEXT] * 90)])
    assert outbox.wait_until_delivered(60)
    outbox.close()
    assert sum(len(batch.points) for batch in batches) == 95
    assert max(len(batch.model_dump_json()) for batch in batches) < MOST_REQUEST_BYTES


def test_a_batch_holds_no_image_but_a_png():
    svg = {"png": base64.b64encode(b'<svg xmlns="http://www.w3.org/2000/svg"/>').decode()}
    with pytest.raises(pydantic.ValidationError, match="not a PNG"):
        Batch(worker="w", recipe="a", points=[("picture", 1, svg, 1.0)])


def test_rows_that_cannot_be_joined_are_explained(tmp_path):
    with pytest.raises(rdzv.RdzvError, match="a row for each sample"):
        rdzv.PerSample(torch.tensor(1))
    with rdzv.Replica({"model": nn.Linear(1, 1)}, rdzv.Settings(steps=1, directory=tmp_path)) as replica:
        step = next(replica.steps())
        for length in (2, 3):
            step.measure({"tokens": rdzv.PerSample(torch.ones(4, length))})
        with pytest.raises(rdzv.RdzvError, match="rows of `tokens` have different shapes"):
            step.commit()


@pytest.fixture
def run(tmp_path, monkeypatch):
    run = ThreadRun(tmp_path, monkeypatch)
    yield run
    run.close()


def test_every_node_gets_every_row_once_and_in_order_though_one_dies_while_they_travel(run, monkeypatch):
    """There are more nodes than micro-batches, so one has no rows of its own."""
    seen, broadcast = [], per_sample.broadcast_tensors

    def rows_of(pieces):
        return torch.tensor([[piece, row] for piece in pieces for row in range(piece + 1)])

    def train(node, replica, optimizer):
        for step in replica.steps():
            run.note_step(step.number)
            for piece in step.share(2):
                if step.is_evaluation:
                    step.measure({"rows": rdzv.PerSample(rows_of([piece]))})
                else:
                    step.backward(workload.loss_of(node.model, step.number, piece))
            if step.commit() and step.is_evaluation:
                seen.append((step.number, node.name, replica.nodes, step.per_sample["rows"].tolist()))
                replica.log("val/picture", step.per_sample["rows"])

    def trapped_broadcast(*arguments):
        this_node.get().reach("sending rows")
        return broadcast(*arguments)

    monkeypatch.setattr(per_sample, "broadcast_tensors", trapped_broadcast)
    monkeypatch.setattr("tests.in_process.node.Node._train", train)
    a, b, c = (run.node(name).start() for name in "abc")
    a.until(lambda: {name for _, name, nodes, _ in list(seen) if nodes == 3} == set("abc"), "an evaluation by three")
    b.kill("sending rows")
    run.end_soon()
    a.wait()
    c.wait()
    assert seen[-1][2] == 2
    expected = rows_of(range(2)).tolist()
    assert [rows for *_, rows in seen] == [expected] * len(seen)
    evaluations = [*range(workload.EVALUATE_EVERY, run.steps, workload.EVALUATE_EVERY), run.steps]
    assert [(step, pixels.tolist()) for step, _, pixels in images_in(run.mac.run_folder)] == [
        (step, expected) for step in evaluations
    ]
