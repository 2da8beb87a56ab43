"""One curve from many reports, on disk and in a real TensorBoard."""

import re
from functools import partial

import numpy as np
import pytest
import urllib3
from hypothesis import given
from hypothesis import strategies as st

from rdzv.base.errors import DiskError, Unreachable
from rdzv.client.outbox import MetricsOutbox
from rdzv.formats.event_file import EventFile
from rdzv.formats.metrics import Batch
from rdzv.worker.loggable import as_value
from tests.harness.lab import free_port
from tests.harness.processes import until
from tests.workload.checker import curves


def batch(steps, value=0.0, recipe="a", **fields):
    return Batch(worker="w", recipe=recipe, points=[("loss", step, value, 1.0) for step in steps], **fields)


@given(reports=st.lists(st.lists(st.integers(1, 30)), max_size=8))
def test_each_step_stands_once_and_in_order_whoever_reports_it_first(tmp_path_factory, reports):
    run = tmp_path_factory.mktemp("run")
    writers = [EventFile(run / "tensorboard") for _ in range(2)]
    first = {}
    for number, steps in enumerate(reports):
        writers[number % 2].add(batch(steps, float(number)))
        first = dict.fromkeys(steps, number) | first
    assert curves(run)["loss"] == sorted(first.items())


def test_a_new_recipe_replaces_the_steps_after_the_resume_and_a_leftover_does_not(tmp_path):
    file = EventFile(tmp_path / "tensorboard")
    file.add(batch([1, 2, 3, 4], 1.0))
    file.add(batch([3], 2.0, recipe="b"))
    file.add(batch([3, 4, 5], 1.0, is_leftover=True))
    assert curves(tmp_path)["loss"] == [(1, 1), (2, 1), (3, 2)]


def test_a_resume_at_an_evaluation_keeps_the_step_before_it(tmp_path):
    file = EventFile(tmp_path / "tensorboard")
    file.add(batch([1, 2, 3]))
    file.add(Batch(worker="w", recipe="b", points=[("val/loss", 2, 0.0, 1.0)]))
    assert [step for step, _ in curves(tmp_path)["loss"]] == [1, 2]


def test_half_an_event_is_cut_off(tmp_path):
    EventFile(tmp_path / "tensorboard").add(batch([1, 2]))
    (path,) = (tmp_path / "tensorboard").glob("events*")
    path.write_bytes(path.read_bytes()[:-3])
    EventFile(tmp_path / "tensorboard").add(batch([2, 3]))
    assert [step for step, _ in curves(tmp_path)["loss"]] == [1, 2, 3]


def test_reports_wait_for_a_disk_and_one_that_can_never_be_recorded_holds_up_no_other(tmp_path, capsys):
    errors, delivered = [DiskError("That disk is full."), KeyError("odd")], []

    def deliver(batch):
        if batch.points and errors:
            raise errors.pop()
        delivered.append(batch)

    outbox = MetricsOutbox(tmp_path, deliver, "w", "a")
    for step in (1, 2):
        outbox.add("loss", step, 0.5)
        assert outbox.wait_until_delivered(60)
    outbox.close()
    assert [point[1] for each in delivered for point in each.points] == [2]
    assert re.search("(?s)could not be recorded.*That disk is full", capsys.readouterr().err)


def test_reports_that_one_process_could_not_deliver_go_with_the_next(tmp_path):
    def away(_):
        raise Unreachable("away")

    first = MetricsOutbox(tmp_path, away, "w", "a")
    first.add("loss", 1, float("nan"))
    until(lambda: first.trouble, "the delivery to fail")
    first.close()
    delivered = []
    MetricsOutbox(tmp_path, delivered.append, "w", "a").close()
    assert [point[:2] for each in delivered for point in each.points] == [("loss", 1)]
    assert not tmp_path.exists()


@pytest.mark.slow
def test_a_running_tensorboard_follows_a_rewritten_curve_and_shows_every_kind_of_value(lab):
    def get(path):
        try:
            response = urllib3.request("GET", f"http://127.0.0.1:{port}/data/plugin/{path}", retries=False)
        except urllib3.exceptions.HTTPError:
            return []
        return response.json() if response.status == 200 else []

    def shown():
        return [(step, value) for _, step, value in get("scalars/scalars?run=mine/tensorboard&tag=loss")]

    port = free_port()
    assert f"http://localhost:{port}" in lab.serve(f"--tensorboard-port={port}", tensorboard=True).output
    file = EventFile(lab.mac.folder / "outputs/runs/mine/tensorboard")
    file.add(batch([1, 3, 4, 5], 1.0))
    until(lambda: len(shown()) == 4, "the first curve")
    file.add(batch([2], 1.0))
    file.add(batch([4], 2.0, recipe="b"))
    file.add(Batch(worker="w", recipe="b", points=[("samples", 4, "# <b>x</b>\n```\n[a](b)", 1.0)]))
    until(lambda: shown() == [(1, 1), (2, 1), (3, 1), (4, 2)], lambda: f"the new curve, not {shown()}")
    rich = {"picture": np.ones((2, 3)), "spread": np.arange(9.0), "flat": np.ones(9), "sound": (np.zeros(80), 8000)}
    file.add(Batch(worker="w", recipe="b", points=[(tag, 4, as_value(each), 1.0) for tag, each in rich.items()]))
    for tag in ("spread", "flat"):
        ((_, _, buckets),) = until(partial(get, f"histograms/histograms?run=mine/tensorboard&tag={tag}"), tag)
        assert sum(count for *_, count in buckets) == 9
    assert get("distributions/distributions?run=mine/tensorboard&tag=spread")
    for listing, tag, route, start in [
        ("images/images", "picture", "images/individualImage", b"\x89PNG"),
        ("audio/audio", "sound", "audio/individualAudio", b"RIFF"),
    ]:
        (entry,) = until(partial(get, f"{listing}?run=mine/tensorboard&tag={tag}"), tag)
        reply = urllib3.request("GET", f"http://127.0.0.1:{port}/data/plugin/{route}?{entry['query']}")
        assert reply.data.startswith(start)
    (text,) = until(lambda: get("text/text?run=mine/tensorboard&tag=samples"), "the text")
    assert "# &lt;b&gt;x&lt;/b&gt;\n```\n[a](b)" in text["text"]
