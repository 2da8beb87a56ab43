"""Each run's state, from the reports in etcd and the checkpoints on the hub."""

from collections import defaultdict
from collections.abc import Sequence
from math import isfinite
from typing import Literal

from pydantic import BaseModel

from rdzv.base.console import plain_name
from rdzv.client.launch import DEFAULT_ID
from rdzv.formats.hub_messages import StoredRun
from rdzv.membership.status import Machine, NodeReport, WorkerReport

UNNAMED = "(unnamed)"  # until a worker has worked its run's name out, and for an ordinary script


class NodeStatus(Machine, frozen=True):
    state: Literal["starting", "training", "waiting", "standby"]
    waiting_for: str = ""
    share: float | None = None  # of the batch
    samples_per_second: float | None = None


class RunStatus(BaseModel, frozen=True):
    name: str
    state: Literal["starting", "training", "waiting", "stopped", "crashed", "finished"]
    step: int | None = None
    steps: int | None = None
    loss: float | None = None  # of the last step while it is live, and else of the last evaluation
    seconds_left: float | None = None
    checkpoint: int | None = None  # the step of the newest one on the coordinator
    steps_behind: int | None = None  # how far that is behind the step that the nodes have reached
    size_bytes: int = 0
    nodes: list[NodeStatus] = []
    cause: str | None = None  # of a crash
    crashed_on: str | None = None  # the node's name


def nodes_by_run(nodes: Sequence[NodeReport], workers: Sequence[WorkerReport]) -> dict[str, list[NodeReport]]:
    """A node with no worker yet belongs to the run of the others under its id."""
    ids = {node.node: node.rdzv_id for node in nodes}
    known = {ids.get(worker.node): worker.run for worker in sorted(workers, key=lambda each: each.is_in_group)}
    found = defaultdict(list)
    for node in sorted(nodes, key=lambda each: each.machine.name):
        found[known.get(node.rdzv_id, UNNAMED if node.rdzv_id == DEFAULT_ID else plain_name(node.rdzv_id))].append(node)
    return dict(found)


def describe(
    nodes: Sequence[NodeReport], workers: Sequence[WorkerReport], stored: Sequence[StoredRun]
) -> list[RunStatus]:
    """The live runs come first."""
    inactive = {run.name: _inactive(run) for run in stored}
    live = [
        _live(inactive.pop(name, RunStatus(name=name, state="starting")), its_nodes, workers)
        for name, its_nodes in nodes_by_run(nodes, workers).items()
    ]
    return [*live, *inactive.values()]


def _inactive(run: StoredRun) -> RunStatus:
    # What fails beside a finished run does not undo it, unless that was training to extend it.
    crash = None if run.is_finished and run.crash and run.crash.steps <= (run.steps or 0) else run.crash
    return RunStatus(
        name=run.name,
        state="crashed" if crash else "finished" if run.is_finished else "stopped",
        cause=crash.cause if crash else None,
        crashed_on=crash.node if crash else None,
        step=run.checkpoint,
        steps=run.steps,
        loss=_finite((run.validation or {}).get("loss")),
        checkpoint=run.checkpoint,
        steps_behind=max(0, run.reached - (run.checkpoint or 0)),
        size_bytes=run.size_bytes,
    )


def _live(stored: RunStatus, nodes: Sequence[NodeReport], workers: Sequence[WorkerReport]) -> RunStatus:
    own = {node.node: [worker for worker in workers if worker.node == node.node] for node in nodes}
    statuses = [_node(node, own[node.node]) for node in nodes]
    states = {each.state for each in statuses}
    state = "training" if "training" in states else "starting" if states == {"starting"} else "waiting"
    update: dict[str, object] = {"state": state, "nodes": statuses, "cause": None, "crashed_on": None}
    ahead = max((worker for its in own.values() for worker in its), key=lambda each: each.step, default=None)
    if ahead:
        left = ahead.seconds_per_step and (ahead.steps - ahead.step) * ahead.seconds_per_step
        update |= {
            "step": ahead.step or stored.step,
            "steps_behind": max(0, ahead.step - (stored.checkpoint or 0)),
            "steps": ahead.steps,
            "loss": _finite(ahead.loss),
            "seconds_left": left,
        }
    return stored.model_copy(update=update)


def _node(node: NodeReport, workers: Sequence[WorkerReport]) -> NodeStatus:
    waiting_for = next((each for each in (*(worker.waiting for worker in workers), node.waiting) if each), "")
    machine = node.machine.model_dump()
    if not any(worker.is_in_group for worker in workers):
        if reason := next((worker.standby for worker in workers if worker.standby), ""):
            return NodeStatus(**machine, state="standby", waiting_for=reason)
        return NodeStatus(**machine, state="waiting" if waiting_for else "starting", waiting_for=waiting_for)
    share, speed = sum(each.share for each in workers), sum(each.samples_per_second for each in workers)
    return NodeStatus(**machine, state="training", waiting_for=waiting_for, share=share, samples_per_second=speed)


def _finite(value: float | None) -> float | None:
    return value if value is not None and isfinite(value) else None
