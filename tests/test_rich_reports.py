"""Reports that are more than a mean: every sample's own values, and images."""

import base64
import io

import numpy as np
import pydantic
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn

import rdzv
from rdzv.formats.images import LONGEST_EDGE
from rdzv.formats.metrics import Batch
from rdzv.worker import per_sample
from tests.in_process import workload
from tests.in_process.links import this_node
from tests.in_process.run import ThreadRun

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


@pytest.mark.parametrize("value", [torch.ones(5), torch.ones(2, 3, 8, 8), None])
def test_what_is_no_image_is_named(tmp_path, value):
    with pytest.raises(rdzv.RdzvError, match="Cannot log `mine`, which has the shape"):
        log_alone(tmp_path, value)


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
