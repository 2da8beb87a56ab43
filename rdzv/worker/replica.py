"""The Replica's life: hand out steps, regroup when one fails, and store the result."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from rdzv.base.errors import GenerationBroken, RdzvError
from rdzv.base.failures import explain_errors
from rdzv.formats.snapshot import Stateful
from rdzv.group.base import Group
from rdzv.sync import modes
from rdzv.sync.scaling import LossScale
from rdzv.sync.speed.step_timer import StepTimer
from rdzv.worker.checkpoints.healing import Healer
from rdzv.worker.checkpoints.state import State
from rdzv.worker.cluster.base import Cluster
from rdzv.worker.cluster.standby import Standby
from rdzv.worker.progress import RunProgress
from rdzv.worker.reducers.dry_run import DryRun
from rdzv.worker.reducers.replicated import ReplicatedReducer
from rdzv.worker.reports import Outcome, StepFlags
from rdzv.worker.settings import Settings
from rdzv.worker.step import Step
from rdzv.worker.step_machine import StepMachine
from rdzv.worker.worker import Worker
from rdzv.worker.workload import Workload

ALIGN_EVERY_STEPS = 200  # different GPUs round differently, so their replicas drift apart


class Replica(Worker):
    """Keeps `state` in step with the other workers', checkpoints it, and resumes it. See docs/own-loop.md.

    with Replica({"model": model, "optimizer": optimizer}, Settings(steps=1000)) as replica:
        for step in replica.steps():
            for piece in step.share(8):
                step.backward(loss_of(step.number, piece))
            if step.commit():
                optimizer.step()
    """

    def __init__(self, state: Mapping[str, Stateful], settings: Settings, *, cluster: Cluster | None = None) -> None:
        """`cluster` is for rdzv's own tests, and is not part of the public API."""
        explain_errors()
        self._state = State(state)
        self._state.capture()  # what cannot be saved is better found now than after an hour
        super().__init__(settings, self._state.model, self._state.device, cluster)
        self._scale = LossScale(settings.loss_scaling)
        self._mode = modes.choose(self._state.names, settings.sync)
        if self._mode.state:
            self._state.add("rdzv.sync", self._mode.state)
        self._timer = StepTimer(self._mode, self.log, settings.micro_batch)
        self._machine: StepMachine | None = None  # of the latest group, or dry run
        self._workload: Workload = Workload(self._state, self._mode, self._progress, settings)
        self._timer.on_step = self._workload.stepped
        self._is_running_dry = False

    @property
    def nodes(self) -> int:
        return 1 if self._is_running_dry else super().nodes

    @property
    def speedup(self) -> float | None:
        """The speed of the last few seconds over that of the fastest node alone. None until measured, or alone."""
        return self._timer.speedup

    def steps(self) -> Iterator[Step]:
        """The steps that remain. One that a fault interrupted comes again; those that others did are skipped.

        A worker that is being timed for standby gets parts of a step, whose commits fail.
        """
        self._require_entered()
        if not self._machine:
            self._state.note_what_is_frozen()
        if not self._cluster.must_meet():
            self._load_final_checkpoint()
        was_complete, standby = self._is_complete, self._cluster.standby
        while not self._is_complete:
            if self._group and self._machine:
                yield self._machine.begin()
                with self._regrouping_on_a_fault():
                    self._between_steps(self._group, self._machine.end())
            elif self._leave:
                raise self._leave.exit()
            elif self._cluster.has_ended():
                self._healer.look_for_checkpoint()
                self._load_final_checkpoint()
                break
            elif standby and standby.wants_dry_run:
                yield from self._run_dry(standby)
            elif standby and standby.wants_checkpoint:
                self._healer.follow(give_up=lambda: bool(self._leave) or standby.will_be_healed)
                standby.looked_for_checkpoint()
            else:
                self._move_to(self._cluster.next_group)
        self._finish(was_complete)

    @property
    def _step_held(self) -> int:
        return self.steps_done

    def _look_for_checkpoint(self) -> None:
        self._outputs.checkpoints.history.begin(self._state.capture(), self._settings.reloaded_weights)
        self._healer = Healer(self._state, self._progress, self._outputs, self._mode, self._cluster)
        self._workload.checkpoint_step = self._healer.step_found

    def _save_before_leaving(self, error: BaseException | None) -> int:
        if self._machine:
            self._machine.drop_open_step()
        update_was_cut_short = bool(error and self._machine and self._machine.is_updating)
        if not (self._others_go_on or update_was_cut_short):
            self._save()
        return self._outputs.saved[0]

    def _on_long_wait(self) -> None:
        self._save()

    @property
    def _is_complete(self) -> bool:
        return self._progress.is_at_end and self._mode.is_merged(self.steps_done)

    def _load_final_checkpoint(self) -> None:
        while (found := self._healer.checkpoint) and self._progress.ends_run(found.manifest.position):
            is_loaded = self._is_complete and self._progress.position.order == found.manifest.position.order
            if is_loaded or self._healer.load_checkpoint():
                return

    def _run_dry(self, standby: Standby) -> Iterator[Step]:
        """Bad samples are for the real step to judge."""
        progress = RunProgress(replace(self._settings, evaluate_every=None, skip_bad_samples=sys.maxsize))
        progress.position = self._progress.position
        dry_run = DryRun(self._state, self._scale, self._watchdog, by_samples=self._settings.micro_batch == "auto")
        self._machine = StepMachine(
            dry_run, progress, self._watchdog, own_flags=lambda: StepFlags.NONE, on_commit=self._record
        )
        self._is_running_dry = True
        yield from dry_run.steps(self._machine)
        standby.ran_dry(dry_run.batch_seconds, dry_run.pieces, dry_run.busy_seconds)

    def _leave_group(self) -> None:
        if self._machine:
            self._machine.give_up_on_reports()
        super()._leave_group()
        self._workload.left_group()
        self._is_running_dry = False

    def _move_to(self, next_group: Callable[[], Group | None]) -> None:
        self._leave_group()
        with self._regrouping_on_a_fault():
            self._group = next_group()
        if group := self._group:
            reducer = ReplicatedReducer(self._state, group, self._scale, self._watchdog, self._mode, self._timer)
            self._machine = self._step_machine(reducer)
            with self._regrouping_on_a_fault():
                self._timer.join(group, self._healer.align(group, self._timer.introduction()))
                self._status.joined(self.steps_done)
                leaves = bool(self._cluster.standby and self._cluster.standby.leaves_at_once(group.nodes))
                if any(group.gather(leaves)):
                    self._leave_group()

    def _between_steps(self, group: Group, outcome: Outcome) -> None:
        """Every worker has heard the same flags, and so takes the same turns here."""
        if outcome.is_own_repeat:
            return
        if outcome.metrics is not None:
            self._timer.end()
        position = self._progress.position
        evaluation_is_next = self._progress.evaluation_is_next  # then a save waits for its result
        saves = not evaluation_is_next and (position.is_best or outcome.anyone(StepFlags.SAVE))
        disbands = self._progress.is_at_end or outcome.disbands
        if self._mode.merge_is_due(position.step):
            self._mode.merge(group, position.step)
            self._timer.merged()
        elif disbands or (saves and not self._mode.delay(position.step)):  # with a delay, a node saves its own copy
            self._mode.merge(group, position.step)
        elif self._mode.merges_in_background:
            self._mode.merge_in_background(group, position.step)
            self._timer.merged()
        if saves and group.is_first_on_node:
            self._save()
        if disbands:
            # Whoever goes on first must not look like a fault to a peer that is still receiving this step.
            with suppress(GenerationBroken):
                group.gather(None)
                self._others_go_on = outcome.others_go_on_without(group.rank)
                group.gather(None)  # the last exchange may be cut short by the first to regroup, so it decides nothing
            self._leave_group()
        elif outcome.has_successor:
            self._move_to(self._cluster.take_successor)
        elif evaluation_is_next or (position.validation is None and self._may_have_drifted):
            self._healer.align(group)
        else:
            self._timer.between_steps(group, self._cluster.why_all_train)

    @property
    def _may_have_drifted(self) -> bool:
        """Merges in the background keep pulling the copies to the same bits, and no step is to wait for more."""
        return self.steps_done % ALIGN_EVERY_STEPS == 0 and not self._mode.delay(self.steps_done)

    def _save(self) -> None:
        self._outputs.save(self._state, self._progress.position)

    def _finish(self, was_complete: bool) -> None:
        self._leave_group()
        is_final = self._progress.is_at_end
        if is_final:
            self._save()

        def is_on_another_node() -> bool:
            return not self._cluster.hub and self._cluster.has_ended()

        is_delivered = self._outputs.deliver(give_up=lambda: self._leave.is_urgent() or is_on_another_node())
        if not (is_delivered or is_on_another_node()):
            raise self._leave.exit()
        if is_final and (failure := self._outputs.checkpoints.failure) and not self._cluster.has_ended():
            raise RdzvError(failure)
        self._conclude(was_complete)
