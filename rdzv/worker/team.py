"""Workers that each do a part of one job, so that none can stand in for another. See docs/own-loop.md."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from rdzv.base.console import Waiting, say
from rdzv.base.errors import GenerationBroken, RdzvError
from rdzv.formats.manifest import Damaged, Manifest, Part, Position
from rdzv.formats.snapshot import Stateful
from rdzv.group.backend import as_default_process_group
from rdzv.group.base import Group
from rdzv.group.waiting import interruptibly
from rdzv.membership.session import new_id
from rdzv.worker.checkpoints.manager import CheckpointManager
from rdzv.worker.checkpoints.shards import Shards
from rdzv.worker.reducers.sharded import ShardedReducer
from rdzv.worker.reports import Outcome, StepFlags
from rdzv.worker.settings import Settings
from rdzv.worker.step import Step
from rdzv.worker.step_machine import StepMachine
from rdzv.worker.worker import Worker

LOOK_FOR_NEWCOMERS_SECONDS = 0.25

Result = TypeVar("Result")


class Team(Worker):
    """When a worker comes or goes, the job is shared out anew, and goes on from the last checkpoint."""

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device, *, keeps_best: bool = True) -> None:
        """Of `model`, only the names, shapes and types of the parameters are read."""
        super().__init__(settings, model, device, cluster=None)
        self._keeps_best = keeps_best
        self._checkpoint: Manifest | None = None
        self._resumes_from = 0
        self._has_worked = False
        self._reducer: ShardedReducer | None = None
        self._shards: Shards | None = None
        self._generation_is_over = False
        self._has_successor = False  # a group with newcomers, which has formed behind the present one

    @property
    def rank(self) -> int:
        return self._present.rank

    @property
    def size(self) -> int:
        return self._present.size

    @property
    def address(self) -> str | None:
        """At which the other workers can connect to this one. None if they meet only through the relay."""
        return self._present.address

    def mesh(self) -> DeviceMesh:
        """All workers in a row, for FSDP and DTensor."""
        assert self._present and dist.group.WORLD
        # DTensor's caches would take a mesh of the same name for this one, and with it an earlier rank and group.
        return DeviceMesh.from_group(dist.group.WORLD, self._device.type, mesh_dim_names=(new_id(),))

    def gather(self, value: Any) -> list[Any]:
        """Every worker's JSON value, by rank."""
        with self._watchdog.paused():
            return self._present.gather(value)

    def wait_for(
        self, call: Callable[[], Result], *, on_hang: Callable[[], None] | None = None, first_time: bool = False
    ) -> Result:
        """For a call that waits for other workers by means of its own. If one is lost, it is abandoned.

        `on_hang` is called, on another thread, if the call takes far longer than those before it, and should end it.
        A call marked `first_time` gets half an hour, and the watchdog learns anew from it.
        """
        with self._watchdog.watching_library(on_hang, first_time) if on_hang else self._watchdog.paused():
            return interruptibly(call, self._present.check)

    def regroup(self, reason: str) -> NoReturn:
        """End this generation for all workers, as the loss of one does."""
        raise GenerationBroken(reason)

    def work(self, job: Callable[["Team"], None]) -> None:
        """Call `job` for each generation, until the run is complete. A lost worker ends the call with an exception."""
        self._require_entered()
        goes_on = not self._is_stored or self._cluster.must_meet()
        while goes_on:
            if self._leave:
                raise self._leave.exit()
            if self._cluster.has_ended():
                self._go_to(self._checkpoints.newest_shared())
                break
            next_group = self._cluster.take_successor if self._has_successor else self._cluster.next_group
            self._has_successor = False
            with self._regrouping_on_a_fault():
                self._group = next_group()
                goes_on = not self._group or self._work_in(self._group, job)
            self._leave_group()
            self._shards = self._reducer = None
            gc.collect()  # the old shards lie in reference cycles, and the new ones need their room
        if self._is_stored or self._cluster.has_ended():
            if not self._outputs.deliver(give_up=self._leave.is_urgent):
                raise self._leave.exit()
            self._conclude(was_complete=self._is_stored and not self._has_worked)

    def steps(self, state: Mapping[str, Stateful], *, same_samples: bool = False) -> Iterator[Step]:
        """Load this worker's part of the last checkpoint into `state`, and give this generation's steps.

        `same_samples`: all workers compute one and the same loss, as under tensor parallel, so it counts once.
        """
        self._watchdog.made_progress()  # with setting up
        self._watchdog.begin(None)
        shards = self._shards = Shards(state)
        shards.capture()  # what cannot be saved is better found now than after an hour
        self._load(shards)
        self._checkpoints.history.observe(shards.capture(), self.steps_done)
        self._reducer = ShardedReducer(
            shards,
            self._present,
            self._watchdog,
            wants_loss_scale=self._settings.loss_scaling,
            same_samples=same_samples,
        )
        return self._each_step(self._step_machine(self._reducer))

    @property
    def gradient_norm(self) -> float:
        """After a commit: the norm of all workers' gradients together."""
        assert self._reducer
        return self._reducer.norm

    def clip_gradients(self, most_norm: float) -> None:
        """After a commit: bring the norm of all workers' gradients together down to this."""
        assert self._reducer
        self._reducer.clip(most_norm)

    def wait_for_more(self, reason: str) -> None:
        """In place of `steps`, on every worker, when these are too few for the job."""
        self._watchdog.begin(None)
        if not self._cluster.has_room(self.nodes):
            raise RdzvError(reason)
        waiting = Waiting(quiet_seconds=0)
        while not self._end_generation_if_asked(Outcome([StepFlags(each) for each in self.gather(self._own_flags())])):
            waiting.because(f"{reason}\nWaiting for more nodes.")
            time.sleep(LOOK_FOR_NEWCOMERS_SECONDS)

    @property
    def _step_held(self) -> int:
        return self._outputs.saved[0]

    @property
    def _present(self) -> Group:
        if not self._group:
            raise RdzvError("A Team has workers only within the job that `work` calls.")
        return self._group

    @property
    def _checkpoints(self) -> CheckpointManager:
        return self._outputs.checkpoints

    @property
    def _is_stored(self) -> bool:
        return self._checkpoint is not None and self._progress.ends_run(self._checkpoint.position)

    def _open(self, opened: ExitStack) -> None:
        # A collection stops the threads that show this worker to be alive. Were each regroup's to go through all of
        # torch's objects, a busy PC would seem lost just then, and cause the next regroup.
        gc.collect()
        gc.freeze()
        opened.callback(gc.unfreeze)
        super()._open(opened)

    def _look_for_checkpoint(self) -> None:
        found = self._checkpoints.find()
        self._go_to(found.manifest if found else None)

    def _save_before_leaving(self, error: BaseException | None) -> int:
        """A Team saves only when all its workers do, at the end of a step."""
        return self._resumes_from

    def _on_long_wait(self) -> None:
        """A part alone is not worth saving."""

    def _go_to(self, checkpoint: Manifest | None) -> None:
        position = checkpoint.position if checkpoint else Position()
        self._checkpoint, self._progress.position = checkpoint, position
        self._outputs.saved, self._resumes_from = position.order, position.step

    def _work_in(self, group: Group, job: Callable[["Team"], None]) -> bool:
        """Whether there is work for another generation."""
        if group.node_count > 1 and not self._cluster.hub:
            raise RdzvError(
                "On several nodes, this job needs the hub of `make etcd`, which joins the parts of its checkpoints. "
                "Start that, and give its address to --rdzv_backend=etcd."
            )
        self._meet(group)
        if self._is_stored:
            return False
        self._has_worked, self._generation_is_over = True, False
        self._watchdog.begin("setting up")
        try:
            with as_default_process_group(group, self._watchdog.paused):
                job(self)
        finally:
            self._watchdog.begin(None)
        if not self._generation_is_over:  # the job has ended its loop itself
            self._save()
            self._resumes_from = self.steps_done
        return self._generation_is_over and not self._is_stored

    def _save(self) -> None:
        if self._shards:
            self._outputs.save(self._shards, self._progress.position)

    def _meet(self, group: Group) -> None:
        """Agree on the newest whole checkpoint, once everyone's parts have arrived."""
        if not self._outputs.deliver(give_up=self._leave.is_urgent):
            raise self._leave.exit()
        team = group.gather(new_id())[0]
        newest = self._checkpoints.newest_shared() if group.rank == 0 else None
        text = group.broadcast_value(newest and newest.to_text(), source=0)
        if self.steps_done and not text:
            say("There is no whole checkpoint yet, so the run starts over.")
        self._go_to(Manifest.from_text(text) if text else None)
        if self._checkpoint and group.is_first_on_node:
            self._checkpoints.discard_parts_up_to(self._checkpoint)
        self._checkpoints.set_part(Part(team=team, rank=group.rank, size=group.size))
        self._checkpoints.hurry = False
        self._status.joined(self.steps_done)

    def _load(self, shards: Shards) -> None:
        if checkpoint := self._checkpoint:
            place = self._checkpoints.place_of(on_hub=self._cluster.hub is not None)
            say(f"Resuming from step {self.steps_done}, with the checkpoint {place}.")
            try:
                shards.read_from(checkpoint, partial(self._checkpoints.read, checkpoint))
            except Damaged as damage:
                raise GenerationBroken(str(damage)) from damage
            self._checkpoints.warn_of_changed_code(checkpoint)
        elif earlier := self._outputs.earlier_run:
            earlier.load_on_each(self._present, shards)

    def _each_step(self, machine: StepMachine) -> Iterator[Step]:
        while not self._progress.is_at_end:
            yield machine.begin()
            outcome = machine.end()
            if self._progress.is_at_end:
                break
            if self._end_generation_if_asked(outcome):
                return
            is_wanted = outcome.anyone(StepFlags.SAVE) or (self._keeps_best and self._progress.position.is_best)
            # Were one worker to fall a checkpoint behind the others, no set of parts might ever be complete.
            if is_wanted and not outcome.anyone(StepFlags.UPLOADING) and not self._progress.evaluation_is_next:
                self._save()
        self._save()
        self._meet(self._present)
        self._generation_is_over = True
        if not self._is_stored:
            problem = self._checkpoints.failure or "Another worker could not store its part of the last checkpoint."
            raise RdzvError(f"{problem}\nThe same command resumes the run from the checkpoint before.")

    def _end_generation_if_asked(self, outcome: Outcome) -> bool:
        """Whether the flags end this generation. If so, save first, so that the next one loses no step."""
        if not (outcome.disbands or outcome.has_successor):
            return False
        self._save()
        self._checkpoints.hurry = True
        is_missing = False  # a worker that stays delivers its part as the next generation meets
        if StepFlags.LEAVING in outcome.flags[self.rank]:
            is_missing = not self._outputs.deliver_before_leaving(self._leave.is_urgent) or bool(
                self._checkpoints.failure
            )
        if outcome.disbands:
            with suppress(GenerationBroken):
                if not any(self._present.gather(is_missing)):
                    self._resumes_from = self.steps_done
                self._others_go_on = outcome.others_go_on_without(self.rank)
        self._generation_is_over, self._has_successor = True, not outcome.disbands
        return True
