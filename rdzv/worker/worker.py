"""What Replica and Team have in common: entering a run, recording its steps, and leaving it."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn

from rdzv.base import journal
from rdzv.base.console import current_console, local_rank, plain_name, say, warn
from rdzv.base.errors import GenerationBroken, RdzvError
from rdzv.base.failures import explain_errors
from rdzv.base.identity import digest
from rdzv.base.paths import RunFolder
from rdzv.client.launch import Launch
from rdzv.formats.metrics import HPARAMS
from rdzv.group.base import Group
from rdzv.health.watchdog import Watchdog
from rdzv.worker.cluster.base import Cluster, WorkerInfo
from rdzv.worker.cluster.elastic import ElasticCluster
from rdzv.worker.cluster.fixed import FixedCluster
from rdzv.worker.loggable import as_value
from rdzv.worker.outlining import outline
from rdzv.worker.outputs import RunOutputs
from rdzv.worker.progress import RunProgress
from rdzv.worker.reducers.base import Reducer
from rdzv.worker.reports import StepFlags
from rdzv.worker.run_identity import hyperparameters, identify, name_of_run
from rdzv.worker.settings import Settings
from rdzv.worker.signals import LeaveRequest
from rdzv.worker.status import WorkerStatus
from rdzv.worker.step import Step
from rdzv.worker.step_machine import StepMachine
from rdzv.worker.workload import Workload


class Worker(ABC):
    def __init__(self, settings: Settings, model: nn.Module, device: torch.device, cluster: Cluster | None) -> None:
        """Without a `cluster`, it is that of the launcher which started this process."""
        explain_errors()
        self._settings = settings
        self._model = model
        self._outline = outline(model, settings.code)  # before any pass has left its traces
        self._device = device
        self._given_cluster = cluster
        self._progress = self._new_progress()
        self._leave = LeaveRequest(lambda: self._cluster.is_ordered_to_leave())
        self._group: Group | None = None
        self._workload: Workload | None = None  # of a kind of worker that can be on standby
        self._earlier_runs: tuple[str, ...] = ()
        self._others_go_on = False
        self._has_entered = False
        self._finished = False

    @property
    def run(self) -> str:
        """The run's name."""
        self._require_entered()
        return self._outputs.folder.name

    @property
    def steps_done(self) -> int:
        return self._progress.position.step

    @property
    def validation(self) -> dict[str, float]:
        """The metrics of the evaluation after the latest step, if there was one."""
        return dict(self._progress.position.validation or {})

    @property
    def nodes(self) -> int:
        return self._group.node_count if self._group else 0

    def log(self, tag: str, value: Any) -> None:
        """Add a value to the run's TensorBoard, at the latest committed step. Anything else gives a warning.

        A number or a text. An image: one of Pillow, a matplotlib figure, or a tensor or an array such as
        (3, height, width) with floats from 0 to 1. A histogram: a tensor, an array or a list of one dimension.
        Audio: the pair (samples, samples per second), with floats from -1 to 1.
        """
        self._require_entered()
        self._log_at(self.steps_done, tag, value)

    def _log_at(self, step: int, tag: str, value: Any) -> None:
        try:
            encoded = as_value(value)
        except Exception as error:  # drawing a figure may raise anything, and no report is worth the run
            warn(f"Cannot log `{tag}`, so it is left out. {str(error).rstrip('.')}.")
        else:
            self._outputs.outbox.add(plain_name(str(tag)), step, encoded)

    def __enter__(self) -> Self:
        with ExitStack() as opened:
            current_console.get().muted = local_rank() != 0
            opened.callback(setattr, current_console.get(), "muted", False)
            self._open(opened)
            self._opened = opened.pop_all()
        self._has_entered = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._watchdog.begin(None)
        is_spare = bool(self._cluster.standby and self._cluster.standby.is_spare)
        has_spares = bool(self._cluster.standby and self._cluster.standby.has_spares)
        self._others_go_on |= is_spare
        if not self._others_go_on:
            self._status.stopped(self._step_held)
        self._status.left()
        has_work_to_hand_over = self._step_held > 0 and not (self._finished or self._others_go_on)
        with ExitStack() as leaving:
            leaving.callback(journal.note, "left", journal.cause_of(error))  # last: a later point would undo a crash
            leaving.enter_context(self._opened)
            leaving.enter_context(self._cluster.reporting_departure(has_work_to_hand_over))
            if self._finished:
                return
            self._watchdog.close()
            self._cluster.close()  # first, so that the others need not wait while we save
            has_crashed = not (error is None or isinstance(error, SystemExit))
            if has_crashed and self._group:
                self._outputs.outbox.adopt([])  # what was said before a first step that failed
            saved = self._save_before_leaving(error)
            if is_spare:
                say(f"Left run {self.run}, in which this node was on standby.")
            elif self._others_go_on:
                say(f"Left run {self.run} after step {self.steps_done}. The others go on.")
            else:
                self._hand_over(saved, has_crashed, has_spares)

    @property
    @abstractmethod
    def _step_held(self) -> int:
        """The step that this worker can still hand over."""

    @abstractmethod
    def _look_for_checkpoint(self) -> None:
        """Before joining, so that other settings than the run's are refused at once."""

    @abstractmethod
    def _save_before_leaving(self, error: BaseException | None) -> int:
        """Gives the step from which the run would resume."""

    @abstractmethod
    def _on_long_wait(self) -> None:
        """Called again and again while this worker waits for a group."""

    def _name_run(self) -> str:
        return name_of_run(self._settings, self._cluster.rdzv_id)

    def _new_progress(self) -> RunProgress:
        return RunProgress(self._settings)

    def _require_entered(self) -> None:
        if not self._has_entered:
            kind = type(self).__name__
            raise RdzvError(f"This {kind} has not joined its run. Write: with rdzv.{kind}(...) as {kind.lower()}:")

    def _open(self, opened: ExitStack) -> None:
        settings = self._settings
        cluster = self._cluster = self._given_cluster or _launchers_cluster()
        folder = RunFolder(Path(settings.directory), self._name_run())
        identity = identify(settings, folder.name, self._model, self._outline)
        self._outputs = RunOutputs(folder, cluster.hub, identity, settings)
        opened.callback(self._outputs.close)
        self._look_for_checkpoint()

        self._watchdog = Watchdog(cluster.was_dropped, cluster.has_ended)
        opened.callback(self._watchdog.close)
        self._status = WorkerStatus(folder.name, settings.steps)
        length = [settings.steps] if settings.patience is None else [settings.steps, settings.patience]
        info = WorkerInfo(
            identity=identity,
            device=self._device,
            outcome=digest([folder.name, identity.fixed, *length]),
            sweep=settings.sweep,
            watchdog=self._watchdog,
            status=self._status,
            is_leaving=lambda: bool(self._leave),
            on_long_wait=self._on_long_wait,
            workload=self._workload if settings.standby == "auto" else None,
            finished=self._earlier_runs,
        )
        cluster.enter(info)
        opened.callback(cluster.close)
        self._leave.listen()
        opened.callback(self._leave.close)

    def _hand_over(self, saved: int, has_crashed: bool, has_spares: bool) -> None:
        """Wait for the last save, and say where it is."""
        outputs = self._outputs
        is_delivered = outputs.deliver_before_leaving(self._leave.is_urgent, has_crashed)
        if not outputs.checkpoints.is_stored:
            problem = (
                f"Step {outputs.saved[0]} could not be saved. The same command resumes from the checkpoint before."
            )
            if not has_crashed:
                raise RdzvError(problem)
            say(problem)
        elif outputs.checkpoints.failure or not is_delivered:
            say(
                f"Run {self.run} is saved in {outputs.folder.path}, but not all of it is delivered yet. "
                "The same command on this PC delivers it, and resumes the run."
            )
        elif saved:
            sequel = "A node on standby goes on from there." if has_spares else "The same command resumes it."
            say(f"Run {self.run} is saved at step {saved}. {sequel}")

    @contextmanager
    def _regrouping_on_a_fault(self) -> Iterator[None]:
        try:
            yield
        except GenerationBroken as error:
            self._abandon(error)

    def _abandon(self, error: GenerationBroken) -> None:
        say(f"Regrouping after step {self.steps_done}: {error}.")
        self._cluster.abandon()
        self._leave_group()

    def _leave_group(self) -> None:
        if self._group:
            self._group.close()
            self._status.left()
            self._group = None

    def _step_machine(self, reducer: Reducer) -> StepMachine:
        return StepMachine(reducer, self._progress, self._watchdog, own_flags=self._own_flags, on_commit=self._record)

    def _own_flags(self) -> StepFlags:
        """What this worker knows, and all must act on at the same step."""
        flags = StepFlags.LEAVING if self._leave else StepFlags.NONE
        if self._cluster.was_dropped() or self._cluster.wants_new_group():
            flags |= StepFlags.REGROUP
        elif self._cluster.tend_successor():
            flags |= StepFlags.HAS_SUCCESSOR
        if self._outputs.save_is_due and self._group and self._group.rank == 0:
            flags |= StepFlags.SAVE
        if self._outputs.checkpoints.is_uploading:
            flags |= StepFlags.UPLOADING
        return flags

    def _record(self, step: Step, own_weight: float, weight: float) -> None:
        for name, value in step.metrics.items():
            self._log_at(step.number, f"{'val' if step.is_evaluation else 'train'}/{name}", value)
        if not step.is_evaluation:
            self._log_at(step.number, "cluster/nodes", self.nodes)
            self._status.committed(step.number, step.metrics.get("loss"), own_weight, weight)
            if step.number == 1:
                self.log(HPARAMS, json.dumps(hyperparameters(self._settings)))

    def _conclude(self, was_complete: bool) -> None:
        self._cluster.finish()
        self._watchdog.close()  # nobody waits for what the script does now
        self._finished = True
        already = "already " if was_complete else ""
        if self._progress.position.has_stopped:
            say(f"Run {self.run} has {already}finished, at step {self.steps_done}. A callback stopped it.")
        elif self._progress.is_at_end and self.steps_done < self._settings.steps:
            say(
                f"Run {self.run} has {already}finished, at step {self.steps_done}. "
                f"It stopped early, as val/{self._settings.monitor} no longer improved. "
                "A larger patience would extend it."
            )
        elif was_complete:
            say(f"Run {self.run} has already finished, at step {self.steps_done}. More steps would extend it.")
        elif self._progress.is_at_end:
            say(f"Run {self.run} has finished, at step {self.steps_done}.")
        else:
            say(f"Run {self.run} has finished on the other nodes, which hold its last checkpoint.")
            say("This etcd remembers that, so to start over, give the run another name.")


def _launchers_cluster() -> Cluster:
    if launch := Launch.inherited():
        return ElasticCluster.connect(launch)
    return FixedCluster() if "WORLD_SIZE" in os.environ else Cluster()
