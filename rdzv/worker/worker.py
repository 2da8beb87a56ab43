"""What a worker does in any run: enter it, record its steps, hear the news, and leave."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Self

import torch
from torch import nn

from rdzv.base.console import current_console, say
from rdzv.base.errors import GenerationBroken, RdzvError
from rdzv.base.failures import explain_errors
from rdzv.base.identity import digest
from rdzv.base.paths import RunFolder
from rdzv.client.launch import Launch
from rdzv.formats.manifest import Position
from rdzv.formats.metrics import HPARAMS
from rdzv.group.base import Group
from rdzv.health.watchdog import Watchdog
from rdzv.worker.checkpoints.manager import CheckpointManager
from rdzv.worker.checkpoints.storage import Storage
from rdzv.worker.cluster.base import Cluster, Worker
from rdzv.worker.cluster.elastic import ElasticCluster
from rdzv.worker.cluster.fixed import FixedCluster
from rdzv.worker.replica_reducer import StepFlags
from rdzv.worker.run_identity import hyperparameters, identify, name_of_run
from rdzv.worker.settings import Settings
from rdzv.worker.signals import LeaveRequest
from rdzv.worker.status import WorkerStatus
from rdzv.worker.step import Step


class Participant(ABC):
    """The common part of `Replica` and `Team`."""

    _archive_type = CheckpointManager

    def __init__(self, settings: Settings, model: nn.Module, device: torch.device) -> None:
        explain_errors()
        self._settings = settings
        self._model = model
        self._device = device
        self._leave = LeaveRequest(lambda: self._cluster.is_ordered_to_leave())
        self._group: Group | None = None
        self._others_go_on = False
        self._finished = False

    @property
    def run(self) -> str:
        """The run's name."""
        return self._storage.folder.name

    @property
    def steps_done(self) -> int:
        return self._position.step

    @property
    def validation(self) -> dict[str, float]:
        """The metrics of the evaluation after the latest step, if there was one."""
        return dict(self._position.validation or {})

    @property
    def nodes(self) -> int:
        return self._group.node_count if self._group else 0

    def log(self, tag: str, value: float | str) -> None:
        """Add a number or a text to the run's TensorBoard, at the latest committed step."""
        self._storage.outbox.add(tag, self._position.step, value if isinstance(value, str) else float(value))

    def __enter__(self) -> Self:
        with ExitStack() as opened:
            current_console.get().muted = os.environ.get("LOCAL_RANK", "0") != "0"
            opened.callback(setattr, current_console.get(), "muted", False)
            self._open(opened)
            self._opened = opened.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._watchdog.begin(None)
        if not self._others_go_on:
            self._status.stopped(self._step_held)
        self._status.left()
        has_work_to_hand_over = self._step_held > 0 and not (self._finished or self._others_go_on)
        with self._opened, self._cluster.reporting_departure(has_work_to_hand_over):
            if self._finished:
                return
            self._watchdog.close()
            self._cluster.close()  # first, so that the others need not wait while we save
            has_crashed = not (error is None or isinstance(error, SystemExit))
            saved = self._save_before_leaving(error)
            if self._others_go_on:
                say(f"Left run {self.run} after step {self.steps_done}. The others go on.")
            else:
                self._hand_over(saved, has_crashed)

    @property
    @abstractmethod
    def _position(self) -> Position: ...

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
    def _on_long_wait(self) -> None: ...

    def _open(self, opened: ExitStack) -> None:
        settings = self._settings
        cluster = self._cluster = _find_cluster()
        folder = RunFolder(Path(settings.directory), name_of_run(settings, cluster.rdzv_id))
        identity = identify(settings, folder.name, self._model)
        self._storage = Storage(folder, cluster.hub, identity, settings, self._archive_type)
        opened.callback(self._storage.close)
        self._look_for_checkpoint()

        self._watchdog = Watchdog(cluster.was_dropped, cluster.has_ended)
        opened.callback(self._watchdog.close)
        outcome = digest([folder.name, identity.fixed, settings.steps])
        self._status = WorkerStatus(folder.name, settings.steps)
        parts = self._watchdog, self._status, self._leave.__bool__, self._on_long_wait
        cluster.enter(Worker(identity, self._device, outcome, settings.sweep, *parts))
        opened.callback(cluster.close)
        self._leave.listen()
        opened.callback(self._leave.close)

    def _hand_over(self, saved: int, has_crashed: bool) -> None:
        """Wait for the last save, and say where it is."""
        storage = self._storage
        is_delivered = storage.deliver_before_leaving(self._leave.is_urgent, has_crashed)
        if not storage.archive.is_stored:
            problem = (
                f"Step {storage.saved[0]} could not be saved. The same command resumes from the checkpoint before."
            )
            if not has_crashed:
                raise RdzvError(problem)
            say(problem)
        elif storage.archive.failure or not is_delivered:
            say(
                f"Run {self.run} is saved in {storage.folder.path}, but not all of it is delivered yet. "
                "The same command on this PC delivers it, and resumes the run."
            )
        elif saved:
            say(f"Run {self.run} is saved at step {saved}. The same command resumes it.")

    def _is_final(self, position: Position) -> bool:
        return position.step >= self._settings.steps and not self._evaluation_is_due(position)

    def _evaluation_is_due(self, position: Position) -> bool:
        every, step = self._settings.evaluate_every, position.step
        if every is None or step == 0 or position.validation is not None:
            return False
        return step % every == 0 or step >= self._settings.steps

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

    def _news(self) -> StepFlags:
        news = StepFlags.LEAVING if self._leave else StepFlags.NONE
        if self._cluster.was_dropped() or self._cluster.could_do_better():
            news |= StepFlags.REGROUP
        elif self._cluster.tend_successor():
            news |= StepFlags.HAS_SUCCESSOR
        if self._storage.save_is_due and self._group and self._group.rank == 0:
            news |= StepFlags.SAVE
        return news

    def _record(self, step: Step, metrics: dict[str, float], own_weight: float, weight: float) -> None:
        """Once the position has moved past the step."""
        for name, value in metrics.items():
            self.log(f"{'val' if step.is_evaluation else 'train'}/{name}", value)
        if not step.is_evaluation:
            self.log("cluster/nodes", self.nodes)
            self._status.committed(step.number, metrics.get("loss"), own_weight, weight)
            if step.number == 1:
                self.log(HPARAMS, json.dumps(hyperparameters(self._settings)))
        self._watchdog.begin("reporting" if step.is_evaluation else "updating")

    def _conclude(self, was_complete: bool) -> None:
        self._cluster.finish()
        self._watchdog.close()  # nobody waits for what the script does now
        self._finished = True
        if was_complete:
            say(f"Run {self.run} has already finished, at step {self.steps_done}. More steps would extend it.")
        elif self._is_final(self._position):
            say(f"Run {self.run} has finished, at step {self.steps_done}.")
        else:
            say(f"Run {self.run} has finished on the other nodes, which hold its last checkpoint.")
            say("This etcd remembers that, so to start over, give the run another name.")


def _find_cluster() -> Cluster:
    if launch := Launch.inherited():
        return ElasticCluster(launch)
    return FixedCluster() if "WORLD_SIZE" in os.environ else Cluster()
