"""The Replica's life: open, hand out steps, regroup when one fails, and store the result."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from rdzv import console
from rdzv.checkpoint.manifest import Position
from rdzv.checkpoint.snapshot import State, Stateful
from rdzv.console import say
from rdzv.curves.records import HPARAMS
from rdzv.errors import GenerationBroken, RdzvError
from rdzv.failures import explain_errors
from rdzv.group.base import Group
from rdzv.identity import digest
from rdzv.launch import Launch
from rdzv.layout import RunFolder
from rdzv.replica.alignment import Alignment
from rdzv.replica.cluster import Cluster, Worker
from rdzv.replica.elastic import ElasticCluster
from rdzv.replica.fingerprints import hyperparameters, identify, name_of_run
from rdzv.replica.fixed import FixedCluster
from rdzv.replica.reduction import News, Outcome, Reduction
from rdzv.replica.settings import Settings
from rdzv.replica.signals import LeaveRequest
from rdzv.replica.step import Step, Tally
from rdzv.replica.storage import Storage
from rdzv.replica.vitals import Vitals
from rdzv.replica.watchdog import Watchdog
from rdzv.speed.timekeeper import Timekeeper
from rdzv.sync import modes
from rdzv.sync.scaling import LossScale

ALIGN_EVERY_STEPS = 200  # unlike cards round differently, so their replicas drift apart


class Replica:
    """Keeps `state` in step with the other workers', checkpoints it, and resumes it. See docs/own-loop.md.

    with Replica({"model": model, "optimizer": optimizer}, Settings(steps=1000)) as replica:
        for step in replica.steps():
            for piece in step.share(8):
                step.backward(loss_of(step.number, piece))
            if step.commit():
                optimizer.step()
    """

    def __init__(self, state: Mapping[str, Stateful], settings: Settings) -> None:
        explain_errors()
        self._state = State(state)
        self._state.capture()  # what cannot be saved is better found now than after an hour
        self._settings = settings
        self._scale = LossScale(settings.loss_scaling)
        self._mode = modes.choose(self._state.names, settings.sync)
        if self._mode.state:
            self._state.add("rdzv.sync", self._mode.state)
        self._timekeeper = Timekeeper(self._mode, self.log)
        self._leave = LeaveRequest(lambda: self._cluster.is_ordered_to_leave())
        self._group: Group | None = None
        self._step: Step | None = None  # the one that the loop is working on
        self._outcome: Outcome | None = None
        self._failure: GenerationBroken | None = None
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

    @property
    def speedup(self) -> float | None:
        """The speed of the last few seconds over that of the fastest node alone. None until measured, or alone."""
        return self._timekeeper.speedup

    def log(self, tag: str, value: float | str) -> None:
        """Add a number or a text to the run's TensorBoard, at the latest committed step."""
        self._storage.journal.add(tag, self._position.step, value if isinstance(value, str) else float(value))

    def __enter__(self) -> Self:
        with ExitStack() as opened:
            console.muted = os.environ.get("LOCAL_RANK", "0") != "0"
            opened.callback(setattr, console, "muted", False)
            self._open(opened)
            self._opened = opened.pop_all()
        return self

    def steps(self) -> Iterator[Step]:
        """The steps that remain. One that a fault interrupted comes again; those that others did are skipped."""
        if not self._cluster.must_meet():
            self._load_final_checkpoint()
        was_complete = self._is_complete
        while not self._is_complete:
            if self._group:
                yield self._begin_step()
                self._end_step(self._group)
            elif self._leave:
                raise self._leave.exit()
            elif self._cluster.has_ended():
                self._alignment.look_for_checkpoint()
                self._load_final_checkpoint()
                break
            else:
                self._move_to(self._cluster.next_group)
        self._finish(was_complete)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._opened:
            self._watchdog.begin(None)
            if self._finished:
                return
            self._cluster.close()  # first, so that the others need not wait while we save
            if self._step and not self._outcome:
                self._reduction.roll_back()
            update_was_cut_short = bool(error and self._step and self._outcome and not self._step.is_evaluation)
            if not (self._others_go_on or update_was_cut_short):
                self._save()
                self._storage.deliver_before_leaving(lambda: not self._leave or self._leave.is_urgent())
            if self._others_go_on:
                say(f"Left run {self.run} after step {self.steps_done}. The others go on.")
            elif (saved := self._storage.saved[0]) and not self._storage.archive.write_error:
                say(f"Run {self.run} is saved at step {saved}. The same command resumes it.")

    @property
    def _position(self) -> Position:
        return self._alignment.position

    def _open(self, opened: ExitStack) -> None:
        settings = self._settings
        cluster = self._cluster = _find_cluster()
        folder = RunFolder(Path(settings.directory), name_of_run(settings, cluster.rdzv_id))
        identity = identify(settings, folder.name, self._state.model)
        self._storage = Storage(folder, cluster.hub, identity, settings)
        opened.callback(self._storage.close)
        self._alignment = Alignment(self._state, self._storage, self._mode)

        self._watchdog = Watchdog(cluster.was_dropped, cluster.has_ended)
        opened.callback(self._watchdog.close)
        outcome = digest([folder.name, identity.fixed, settings.steps])
        self._vitals = Vitals(folder.name, settings.steps)
        parts = self._watchdog, self._vitals, self._leave.__bool__, self._save
        cluster.enter(Worker(identity, self._state.device, outcome, settings.sweep, *parts))
        opened.callback(cluster.close)
        self._leave.listen()
        opened.callback(self._leave.close)

    @property
    def _is_complete(self) -> bool:
        return self._is_final(self._position) and self._mode.is_merged(self.steps_done)

    def _is_final(self, position: Position) -> bool:
        return position.step >= self._settings.steps and not self._evaluation_is_due(position)

    def _evaluation_is_due(self, position: Position) -> bool:
        every, step = self._settings.evaluate_every, position.step
        if every is None or step == 0 or position.validation is not None:
            return False
        return step % every == 0 or step >= self._settings.steps

    def _load_final_checkpoint(self) -> None:
        while (found := self._alignment.checkpoint) and self._is_final(found.manifest.position):
            is_loaded = self._is_complete and self._position.order == found.manifest.position.order
            if is_loaded or self._alignment.load_checkpoint():
                return

    def _move_to(self, next_group: Callable[[], Group | None]) -> None:
        self._leave_group()
        with self._regrouping_on_a_fault():
            self._group = next_group()
        if group := self._group:
            self._reduction = Reduction(self._state, group, self._mode, self._scale)
            with self._regrouping_on_a_fault():
                self._timekeeper.join(group, self._alignment.align(group, self._timekeeper.introduction()))
                self._vitals.joined(self.steps_done)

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
            self._vitals.left()
            self._group = None

    def _begin_step(self) -> Step:
        is_evaluation = self._evaluation_is_due(self._position)
        number = self._position.step + (0 if is_evaluation else 1)
        share = self._timekeeper.begin(is_evaluation)
        calls = self._watchdog.made_progress, self._reduction.during_last_backward, self._commit
        self._step = Step(number, is_evaluation, share, self._scale.value, *calls)
        self._outcome = self._failure = None
        self._reduction.begin(number, is_evaluation)
        self._watchdog.begin("evaluating" if is_evaluation else "training")
        return self._step

    def _commit(self, tally: Tally) -> dict[str, float] | None:
        step = self._step
        if step is None or self._outcome or self._failure:
            raise RdzvError("Call step.commit() once for each step.")
        self._watchdog.begin("waiting for its device" if tally.weight else None)  # a card runs behind the code
        seconds = self._reduction.send(tally)
        self._watchdog.made_progress()
        self._watchdog.begin(None)
        try:
            self._outcome = self._reduction.run(self._news(), self._timekeeper.computed(tally.pieces, *seconds))
        except GenerationBroken as error:
            self._failure = error
            self._timekeeper.failed()
            return None
        self._timekeeper.heard(step.number, self._outcome.timings)
        if (metrics := self._outcome.metrics) is None:
            return None
        self._alignment.position = self._position.after(metrics if step.is_evaluation else None)
        for name, value in metrics.items():
            self.log(f"{'val' if step.is_evaluation else 'train'}/{name}", value)
        if not step.is_evaluation:
            self.log("cluster/nodes", self.nodes)
            self._vitals.committed(step.number, metrics.get("loss"), tally.weight, self._outcome.weight)
            if step.number == 1:
                self.log(HPARAMS, json.dumps(hyperparameters(self._settings)))
        self._watchdog.begin("reporting" if step.is_evaluation else "updating")
        return metrics

    def _news(self) -> News:
        news = News.LEAVING if self._leave else News.NONE
        if self._cluster.was_dropped() or self._cluster.could_do_better():
            news |= News.REGROUP
        elif self._cluster.tend_successor():
            news |= News.HAS_SUCCESSOR
        if self._storage.save_is_due and self._group and self._group.rank == 0:
            news |= News.SAVE
        return news

    def _end_step(self, group: Group) -> None:
        self._watchdog.made_progress()
        self._watchdog.begin(None)
        if self._failure:
            self._step = None
            self._abandon(self._failure)
            return
        if (outcome := self._outcome) is None:
            raise RdzvError("The loop must call step.commit() for each step, even with no micro-batch to work on.")
        self._step = None
        if outcome.metrics is not None:
            self._timekeeper.end()
        with self._regrouping_on_a_fault():
            self._between_steps(group, outcome)

    def _between_steps(self, group: Group, outcome: Outcome) -> None:
        """Every worker has heard the same news, and so takes the same turns here."""
        position = self._position
        evaluation_is_next = self._evaluation_is_due(position)  # then a save waits for its result
        saves = not evaluation_is_next and (position.is_best or outcome.anyone(News.SAVE))
        disbands = self._is_final(position) or outcome.anyone(News.REGROUP | News.LEAVING)
        if self._mode.merge_is_due(position.step):
            self._mode.merge(group, position.step)
            self._timekeeper.merged()
        elif saves or disbands:
            self._mode.merge(group, position.step)
        if saves and group.is_first_on_node:
            self._save()
        if disbands:
            # Whoever goes on first must not look like a fault to a peer that is still receiving this step.
            with suppress(GenerationBroken):
                group.gather(None)
                stayers = [news for news in outcome.news if News.LEAVING not in news]
                self._others_go_on = News.LEAVING in outcome.news[group.rank] and bool(stayers)
            self._leave_group()
        elif outcome.everyone(News.HAS_SUCCESSOR):
            self._move_to(self._cluster.take_successor)
        elif evaluation_is_next or (position.validation is None and position.step % ALIGN_EVERY_STEPS == 0):
            self._alignment.align(group)
        else:
            self._timekeeper.between_steps(group)

    def _save(self) -> None:
        self._storage.save(self._state, self._position)

    def _finish(self, was_complete: bool) -> None:
        self._leave_group()
        is_final = self._is_final(self._position)
        if is_final:
            self._save()
        if not self._storage.deliver(give_up=self._leave.is_urgent):
            raise self._leave.exit()
        if is_final and (write_error := self._storage.archive.write_error) and not self._cluster.has_ended():
            raise RdzvError(f"{write_error}. Make room; the same command then resumes the run.")
        self._cluster.finish()
        self._finished = True
        if was_complete:
            say(f"Run {self.run} has already finished, at step {self.steps_done}. More steps would extend it.")
        elif is_final:
            say(f"Run {self.run} has finished, at step {self.steps_done}.")
        else:
            say(f"Run {self.run} has finished on the other nodes, which hold its last checkpoint.")
            say("This etcd remembers that, so to start over, give the run another name.")


def _find_cluster() -> Cluster:
    if launch := Launch.inherited():
        return ElasticCluster(launch)
    return FixedCluster() if "WORLD_SIZE" in os.environ else Cluster()
