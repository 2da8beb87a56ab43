"""Runs on a terminal. Everything goes through `Text`, so that no name is taken for markup."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rdzv.base.console import count, plain
from rdzv.membership.status import Gpu
from rdzv.tools.control.status import NodeStatus, RunStatus

MOST_INACTIVE_RUNS = 5


def status_view(runs: Sequence[RunStatus]) -> RenderableType:
    inactive = [run for run in runs if not run.nodes]
    parts = [part for run in runs if run.nodes for part in _live(run)] or [Text("No run is live.\n")]
    if len(inactive) > MOST_INACTIVE_RUNS:
        return Group(*parts, *_crashes(inactive), Text(f"`rdzv runs` lists {count(len(inactive), 'other run')}."))
    return Group(*parts, *([runs_view(inactive)] if inactive else []))


def runs_view(runs: Sequence[RunStatus]) -> RenderableType:
    rows = []
    for run in runs:
        step = _step(run) if run.nodes else _step(run) + _behind(run)  # that of its checkpoint, if it is not live
        rows.append((run.name, run.state, step, _maybe("{:.4f}", run.loss), f"{run.size_bytes / 1e6:,.1f} MB"))
    if not runs:
        return Text("There are no runs yet.")
    return Group(_table(("run", "state", "step", "loss", "size"), rows), *_crashes(runs))


def _crashes(runs: Sequence[RunStatus]) -> Iterator[Text]:
    for run in runs:
        if run.cause is not None:
            cause = run.cause.replace("\n", "\n    ")  # no line of it must pass for one of ours
            yield Text.assemble((run.name, "bold"), f" crashed on {run.crashed_on}: {cause}")


def _live(run: RunStatus) -> Iterator[RenderableType]:
    left = None if run.seconds_left is None else timedelta(seconds=round(run.seconds_left))
    facts = [
        run.state,
        f"step {_step(run)}" if run.steps else "",
        _maybe("loss {:.4f}", run.loss),
        _maybe("{} left", left),
    ]
    facts.append(_maybe("safe at step {}", run.checkpoint) or "no checkpoint on the coordinator yet")
    facts[-1] += _behind(run)
    yield Text.assemble((run.name, "bold"), f": {', '.join(filter(None, facts))}")
    yield _table(("node", "system", "GPU", "memory", "share", "samples/s"), map(_row, run.nodes))
    for node in run.nodes:
        if node.waiting_for:
            yield Text(
                plain(f" {node.waiting_for}" if node.state == "standby" else f" {node.name}: {node.waiting_for}")
            )
    yield Text()


def _row(node: NodeStatus) -> tuple[str, ...]:
    gpus, memory = "\n".join(map(_gpu, node.gpus)) or "none", _memory(node.memory_used_mb, node.memory_mb)
    share = _maybe("{:.0%}", node.share) or node.state
    return node.name, node.system, gpus, memory, share, _maybe("{:,.0f}", node.samples_per_second)


def _gpu(gpu: Gpu) -> str:
    facts = (
        gpu.name.removeprefix("NVIDIA ").removeprefix("GeForce "),
        _memory(gpu.memory_used_mb, gpu.memory_mb),
        _maybe("{:.0f} C", gpu.celsius),
    )
    return ", ".join(filter(None, facts))


def _memory(used: float | None, total: float | None) -> str:
    return "" if used is None or total is None else f"{used / 1024:.1f}/{total / 1024:.0f} GB"


def _step(run: RunStatus) -> str:
    return f"{run.step or 0}/{run.steps}" if run.steps else ""


def _behind(run: RunStatus) -> str:
    return f" ({count(run.steps_behind, 'step')} behind)" if run.steps_behind else ""


def _maybe(form: str, value: object) -> str:
    return "" if value is None else form.format(value)


def _table(columns: Iterable[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=None)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table
