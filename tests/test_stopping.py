"""How a node confirms that it has stopped, and when `rdzv stop` may call that safe."""

from contextlib import closing

import pytest

from rdzv.base.errors import Unreachable
from rdzv.base.timeouts import timeouts
from rdzv.client.etcd import Etcd
from rdzv.formats.hub_messages import StoredRun
from rdzv.membership.mirror import EtcdMirror, is_order_open, order_to_leave
from rdzv.membership.status import WorkerReport
from rdzv.tools.control.status import RunStatus
from rdzv.tools.control.stopping import StopRecord, how_safe

pytest_plugins = ["tests.harness.serving"]


def report(node, step, has_stopped=False, is_in_group=False):
    rest = {"loss": None, "seconds_per_step": None, "share": 0, "samples_per_second": 0, "waiting": "", "steps": 500}
    return WorkerReport(node=node, run="it", step=step, has_stopped=has_stopped, is_in_group=is_in_group, **rest)


def record_of(*reports):
    record = StopRecord("it", {"a": "A", "b": "B"})
    for each in reports:
        record.update([report(*each)])
    return record


@pytest.mark.parametrize(
    ("reports", "silent", "checkpoint", "expected"),
    [
        ([("a", 247, True), ("b", 240)], "b", 247, None),
        ([("a", 0, True)], "", 0, None),
        ([], "", 0, None),
        ([("a", 499)], "", 500, None),
        ([("a", 247, True)], "", None, None),
        ([("a", 247, True), ("b", 0, True)], "a", 100, "step 247, which is only on A. The coordinator has step 100"),
        ([("a", 247, True)], "", 100, "got to step 247, but A ended without delivering it"),
        ([("a", 247, True), ("b", 247, True)], "ab", 0, "only on A and B. The coordinator has no checkpoint"),
        ([("a", 247), ("b", 0, True)], "a", 247, "A went silent at step 247 or later"),
        ([("a", 247)], "a", None, "A went silent"),
        ([], "a", 100, "A went silent at step 247 or later"),
        ([("b", 0, True)], "a", 0, "A went silent at step 247 or later"),
        ([("a", 247), ("a", 100, True)], "", 100, "got to step 247, but lost a worker before it could save"),
    ],
)
def test_a_stop_is_safe_once_the_coordinator_has_the_step_that_a_node_confirmed(reports, silent, checkpoint, expected):
    run = StoredRun(name="it", checkpoint=checkpoint or None, reached=247, steps=500, validation=None, size_bytes=0)
    problem = record_of(*reports).why_not_safe(list(silent), None if checkpoint is None else [run])
    assert expected in problem if expected else problem is None


def test_a_stop_claims_no_step_that_it_has_not_heard_of():
    assert record_of().why_not_safe(["a"], []) == "A went silent before confirming the stop, and may still be running."
    run = RunStatus(name="it", state="stopped", checkpoint=7)
    assert "safe at step 7" in how_safe(run, was_training=True)
    assert "safe" not in how_safe(run, was_training=False)


def test_a_node_confirms_its_stop_though_etcd_is_away_for_a_moment(lab, serve_here, monkeypatch):
    monkeypatch.setattr(timeouts, "retry", 0.01)
    serve_here()
    order_to_leave(etcd := Etcd(lab.access()), "it", "a")
    delete, outage = etcd.delete, [Unreachable("etcd is restarting")] * 2

    def failing(key):
        if outage:
            raise outage.pop()
        delete(key)

    monkeypatch.setattr(etcd, "delete", failing)
    with closing(EtcdMirror(etcd, "it")) as mirror:
        mirror.confirm_leaving("a")
    assert not is_order_open(etcd, "it", "a")


def test_a_node_is_drained_safely_only_if_another_carries_on_from_its_step():
    record = record_of(("a", 146))
    assert record.is_carried_on([report("c", 146)], silent=[])
    assert record.is_carried_on([report("c", 150, is_in_group=True)], silent=["a"])
    assert not record.is_carried_on([report("c", 146)], silent=["a"])
    assert not record.is_carried_on([report("spare", 3, is_in_group=True)], silent=[])
