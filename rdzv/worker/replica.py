"""The Replica's life: hand out steps, regroup when one fails, and store the result."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from rdzv.base.errors import GenerationBroken, RdzvError
from rdzv.base.failures import explain_errors
from rdzv.formats.manifest import Position
from rdzv.formats.snapshot import Stateful
from rdzv.group.base import Group
from rdzv.sync import modes
from rdzv.sync.scaling import LossScale
from rdzv.sync.speed.step_timer import StepTimer
from rdzv.worker.checkpoints.healing import Healer
from rdzv.worker.checkpoints.state import State
from rdzv.worker.replica_reducer import Outcome, Reduction, StepFlags
from rdzv.worker.settings import Settings
from rdzv.worker.step import Step, Tally
from rdzv.worker.worker import Participant

ALIGN_EVERY_STEPS = 200  # unlike cards round differently, so their replicas drift apart


class Replica(Participant):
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
        super().__init__(settings, self._state.model, self._state.device)
        self._scale = LossScale(settings.loss_scaling)
        self._mode = modes.choose(self._state.names, settings.sync)
        if self._mode.state:
            self._state.add("rdzv.sync", self._mode.state)
        self._timer = StepTimer(self._mode, self.log)
        self._step: Step | None = None  # the one that the loop is working on
        self._outcome: Outcome | None = None
        self._failure: GenerationBroken | None = None

    @property
    def speedup(self) -> float | None:
        """The speed of the last few seconds over that of the fastest node alone. None until measured, or alone."""
        return self._timer.speedup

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
                self._healer.look_for_checkpoint()
                self._load_final_checkpoint()
                break
            else:
                self._move_to(self._cluster.next_group)
        self._finish(was_complete)

    @property
    def _position(self) -> Position:
        return self._healer.position

    @property
    def _step_held(self) -> int:
        return self.steps_done

    def _look_for_checkpoint(self) -> None:
        self._healer = Healer(self._state, self._storage, self._mode, self._cluster)

    def _save_before_leaving(self, error: BaseException | None) -> int:
        if self._step and not self._outcome:
            self._reduction.roll_back()
        update_was_cut_short = bool(error and self._step and self._outcome and not self._step.is_evaluation)
        if not (self._others_go_on or update_was_cut_short):
            self._save()
        return self._storage.saved[0]

    def _on_long_wait(self) -> None:
        self._save()

    @property
    def _is_complete(self) -> bool:
        return self._is_final(self._position) and self._mode.is_merged(self.steps_done)

    def _load_final_checkpoint(self) -> None:
        while (found := self._healer.checkpoint) and self._is_final(found.manifest.position):
            is_loaded = self._is_complete and self._position.order == found.manifest.position.order
            if is_loaded or self._healer.load_checkpoint():
                return

    def _move_to(self, next_group: Callable[[], Group | None]) -> None:
        self._leave_group()
        with self._regrouping_on_a_fault():
            self._group = next_group()
        if group := self._group:
            self._reduction = Reduction(self._state, group, self._mode, self._scale)
            with self._regrouping_on_a_fault():
                self._timer.join(group, self._healer.align(group, self._timer.introduction()))
                self._status.joined(self.steps_done)

    def _begin_step(self) -> Step:
        is_evaluation = self._evaluation_is_due(self._position)
        number = self._position.step + (0 if is_evaluation else 1)
        share = self._timer.begin(is_evaluation)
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
            self._outcome = self._reduction.run(self._news(), self._timer.computed(tally.pieces, *seconds))
        except GenerationBroken as error:
            self._failure = error
            self._timer.failed()
            return None
        self._timer.heard(step.number, self._outcome.timings)
        if (metrics := self._outcome.metrics) is None:
            return None
        self._healer.position = self._position.after(metrics if step.is_evaluation else None)
        self._record(step, metrics, tally.weight, self._outcome.weight)
        return metrics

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
            self._timer.end()
        with self._regrouping_on_a_fault():
            self._between_steps(group, outcome)

    def _between_steps(self, group: Group, outcome: Outcome) -> None:
        """Every worker has heard the same news, and so takes the same turns here."""
        position = self._position
        evaluation_is_next = self._evaluation_is_due(position)  # then a save waits for its result
        saves = not evaluation_is_next and (position.is_best or outcome.anyone(StepFlags.SAVE))
        disbands = self._is_final(position) or outcome.anyone(StepFlags.REGROUP | StepFlags.LEAVING)
        if self._mode.merge_is_due(position.step):
            self._mode.merge(group, position.step)
            self._timer.merged()
        elif saves or disbands:
            self._mode.merge(group, position.step)
        if saves and group.is_first_on_node:
            self._save()
        if disbands:
            # Whoever goes on first must not look like a fault to a peer that is still receiving this step.
            with suppress(GenerationBroken):
                group.gather(None)
                self._others_go_on = outcome.is_left_behind(group.rank)
            self._leave_group()
        elif outcome.everyone(StepFlags.HAS_SUCCESSOR):
            self._move_to(self._cluster.take_successor)
        elif evaluation_is_next or (position.validation is None and position.step % ALIGN_EVERY_STEPS == 0):
            self._healer.align(group)
        else:
            self._timer.between_steps(group)

    def _save(self) -> None:
        self._storage.save(self._state, self._position)

    def _finish(self, was_complete: bool) -> None:
        self._leave_group()
        is_final = self._is_final(self._position)
        if is_final:
            self._save()

        def is_on_another_node() -> bool:
            return not self._cluster.hub and self._cluster.has_ended()

        is_delivered = self._storage.deliver(give_up=lambda: self._leave.is_urgent() or is_on_another_node())
        if not (is_delivered or is_on_another_node()):
            raise self._leave.exit()
        if is_final and (failure := self._storage.archive.failure) and not self._cluster.has_ended():
            raise RdzvError(failure)
        self._conclude(was_complete)
