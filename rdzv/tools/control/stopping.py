"""Whether a run that was told to stop is safe on the coordinator. That its nodes are gone proves nothing."""

from collections.abc import Collection, Iterable, Mapping

from rdzv.formats.hub_messages import StoredRun
from rdzv.membership.status import WorkerReport
from rdzv.tools.control.status import RunStatus

_FIX = "A node that still runs sends it once it reaches the coordinator. Else start the same command on that PC."


def how_safe(run: RunStatus, was_training: bool) -> str:
    """After a stop. A node that has not trained may not have delivered what an earlier start left on its disk."""
    if was_training:
        return f"It is safe at step {run.checkpoint}."
    return (
        f"It was not training. The coordinator has step {run.checkpoint}; a PC with a later one sends it on a resume."
    )


class StopRecord:
    """What the workers of the nodes that must leave have said."""

    def __init__(self, run: str, names: Mapping[str, str]) -> None:
        """`names` has each of those nodes' names, by its id."""
        self.run = run
        self.names = names
        self.step = 0  # the highest reported
        self._latest: dict[str, WorkerReport] = {}

    def update(self, workers: Iterable[WorkerReport]) -> None:
        for worker in sorted(workers, key=lambda each: (each.step, each.has_stopped)):
            if worker.node in self.names:
                self._latest[worker.node] = worker
                if worker.step >= self.step:
                    self.run, self.step = worker.run, worker.step

    def is_carried_on(self, others: Iterable[WorkerReport], silent: Collection[str]) -> bool:
        """Whether a worker that stays has got as far. Only by training does it show that it lacks nothing of theirs."""
        return any(
            each.run == self.run and each.step >= self.step and (each.is_in_group or not silent)
            for each in others
            if each.node not in self.names
        )

    def why_not_safe(self, silent: Collection[str], stored: Iterable[StoredRun] | None) -> str | None:
        """`silent` are the nodes that went without confirming their order. `stored` is None if there is no hub."""
        run = next((each for each in stored or () if each.name == self.run), None)
        checkpoint = (run and run.checkpoint) or 0
        step = max(self.step, run.reached if run and silent else 0)
        holders = [each.node for each in self._latest.values() if each.step == step]
        is_confirmed = any(self._latest[node].has_stopped for node in holders)
        has_finished = any(checkpoint >= each.steps for each in self._latest.values())
        has_finished |= bool(run and run.has_stopped_early and checkpoint >= step)

        opening = f"Run {self.run} is not safe"
        has = f"step {checkpoint}" if checkpoint else "no checkpoint"
        has = "" if stored is None else f" The coordinator has {has}."
        if silent and not is_confirmed and not has_finished:
            who = self._named(silent)
            if not (step or run):  # an ordinary script, or a run that had not begun
                return f"{who} went silent before confirming the stop, and may still be running."
            return (
                f"{opening}: {who} went silent at step {step} or later, before confirming the stop.{has}\n"
                f"Whatever is left of the later steps is on {who}. {_FIX}"
            )
        if stored is None or checkpoint >= step:
            return None
        if any(node in silent for node in holders):
            return f"{opening}: it stopped at step {step}, which is only on {self._named(holders)}.{has}\n{_FIX}"
        if holders:
            return (
                f"{opening}: it got to step {step}, but {self._named(holders)} ended without delivering it.{has}\n"
                "That PC's console says why. The same command there resumes from the newest checkpoint that it has."
            )
        return (
            f"{opening}: it got to step {step}, but lost a worker before it could save.{has} "
            "A resume goes on from there."
        )

    def _named(self, nodes: Iterable[str]) -> str:
        return " and ".join(sorted({self.names[node] for node in nodes}))
