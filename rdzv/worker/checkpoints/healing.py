"""Bringing a group's replicas to one state. The highest step wins, be it in a worker or in a checkpoint."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.formats.manifest import MODEL, Damaged, Position
from rdzv.formats.snapshot import Snapshot
from rdzv.group.base import Group
from rdzv.group.transfer import send_to_each
from rdzv.sync.modes import Mode
from rdzv.worker.checkpoints.manager import Found
from rdzv.worker.checkpoints.state import RECORDS, TRAINING_WEIGHTS, State
from rdzv.worker.cluster.base import Cluster
from rdzv.worker.outputs import RunOutputs
from rdzv.worker.progress import RunProgress

LARGE_GAP = 1e-3  # of the weights' norm; different GPUs stay far below it between two alignments


class Healer:
    def __init__(self, state: State, progress: RunProgress, outputs: RunOutputs, mode: Mode, cluster: Cluster) -> None:
        self._state = state
        self._progress = progress
        self._outputs = outputs
        self._mode = mode
        self._cluster = cluster
        self._checkpoints = outputs.checkpoints
        self._outbox = outputs.outbox
        self.look_for_checkpoint()

    def look_for_checkpoint(self) -> None:
        self.checkpoint: Found | None = self._checkpoints.find(self._state.capture())

    @property
    def step_found(self) -> int:
        return self.checkpoint.manifest.position.step if self.checkpoint else 0

    def follow(self, give_up: Callable[[], bool]) -> None:
        """For a spare: move to the coordinator's newest checkpoint, to be ready should the run need this worker."""
        with suppress(RdzvError, Damaged, OSError):  # it can do without, until it is needed
            manifest = self._checkpoints.fetch_after(self._progress.position, self._state.capture(), give_up)
            if manifest and not self._progress.ends_run(manifest.position):
                self.checkpoint = Found(manifest, on_hub=False)
                self.load_checkpoint()

    def load_checkpoint(self) -> bool:
        """Move to the checkpoint that was found. If it has gone bad since, find another, and stay."""
        assert self.checkpoint is not None
        try:
            snapshot = self._checkpoints.load(self.checkpoint, self._state.capture())
        except Damaged as damage:
            say(f"Cannot use checkpoint {self.checkpoint.manifest.name}: {damage}. Looking for another.")
            self.look_for_checkpoint()
            return False
        self._restore(snapshot, self.checkpoint.manifest.position)
        self._outputs.saved = self._progress.position.order
        return True

    def align(self, group: Group, note: Any = None) -> list[Any]:
        """Gives every worker's JSON `note`, which comes along for free."""
        self._mode.merge(group, self._progress.position.step)
        was_spare = bool(self._cluster.standby and self._cluster.standby.has_stood_by)
        has_looked_again = False
        continued_on = None  # the rank that has loaded the earlier run
        while True:
            found = self.checkpoint
            compared = self._state.capture(with_optimizers=not self._mode.trains_copies)
            mine = {
                "order": (*self._progress.position.order, self._progress.position.requests),
                "bits": compared.fingerprint(without=RECORDS) if group.size > 1 else "",
                "merged_at": self._mode.merged_at,
                "note": note,
                "is_outdated": was_spare or self._progress.position.step == 0,
                "checkpoint": (found.manifest.position.order, not found.on_hub) if found else ((0, 0), False),
            }
            everyone = group.gather(mine)
            if not has_looked_again and all(each["is_outdated"] for each in everyone):
                has_looked_again = True
                self._take_over()
                continue
            source = max(range(group.size), key=lambda rank: (everyone[rank]["order"], everyone[rank]["merged_at"]))
            loader = max(range(group.size), key=lambda rank: everyone[rank]["checkpoint"])
            if everyone[loader]["checkpoint"][0] <= everyone[source]["order"]:
                if continued_on is not None:
                    source = continued_on
                elif everyone[source]["order"][0] == 0 and (earlier := self._outputs.earlier_run):
                    continued_on = earlier.load_on_one(group, self._state)
                    self._checkpoints.history.observe(self._state.capture(), 0)
                    continue
                break
            if found and group.rank == loader:
                place = self._checkpoints.place_of(found.on_hub)
                say(f"Resuming from step {found.manifest.position.step}, with the checkpoint {place}.")
                self.load_checkpoint()
        states = [(each["order"], each["bits"]) for each in everyone]
        if any(state != states[source] for state in states):
            missed_a_merge = self._mode.merged_at != everyone[source]["merged_at"]
            own = self._state.capture() if self._mode.trains_copies else compared
            self._heal(group, source, own, states[group.rank] != states[source], missed_a_merge)
        return [each["note"] for each in everyone]

    def _take_over(self) -> None:
        """These workers may be spares, whose forerunners are still delivering a later state."""
        awaited = self._cluster.wait_for_leavers(self.step_found)
        self.look_for_checkpoint()
        if self.step_found < awaited:
            say(f"Step {awaited} has not arrived from the node that left. The steps since a checkpoint are redone.")

    def _restore(self, snapshot: Snapshot, position: Position) -> None:
        self._state.restore(snapshot)
        self._progress.position = position
        self._checkpoints.history.observe(self._state.capture(), position.step)

    def _heal(self, group: Group, source: int, own: Snapshot, is_needed_here: bool, missed_a_merge: bool) -> None:
        """The source lists its tensors' checksums, and each worker asks for the tensors that it lacks."""
        offer = [own.checksums, own.tree, self._progress.position.model_dump(), self._outbox.undelivered()]
        checksums, tree, position, points = group.broadcast_value(offer if group.rank == source else None, source)
        held = own.matching(checksums)
        lacking = sum(1 << index for index, path in enumerate(checksums) if is_needed_here and path not in held)
        masks = [int(mask, 16) for mask in group.gather(f"{lacking:x}")]
        wanted = [{path for index, path in enumerate(checksums) if mask >> index & 1} for mask in masks]
        received = send_to_each(group, source, own.tensors, wanted)
        if not is_needed_here:
            return
        ahead = Position.model_validate(position)
        if ahead.step > self._progress.position.step:
            say(f"Caught up with the others at step {ahead.step}.")
            self._outbox.adopt([tuple(point) for point in points])
        elif ahead.step > 0 and not missed_a_merge and (gap := _gap(own, received)) > LARGE_GAP:
            say(
                f"Warning: at step {ahead.step} this worker's weights were {gap:.1%} away from the others', and "
                "have been replaced. That is more than rounding: check its GPU, and code that changes weights."
            )
        self._restore(Snapshot(held | received, tree), ahead)


def _gap(own: Snapshot, theirs: Mapping[str, torch.Tensor]) -> float:
    """Among the weights that differ."""
    difference = size = 0.0
    for path, tensor in theirs.items():
        mine = own.tensors.get(path)
        is_alike = mine is not None and mine.shape == tensor.shape
        if path.startswith((f"{MODEL}/", f"{TRAINING_WEIGHTS}/")) and tensor.is_floating_point() and is_alike:
            difference += float(torch.dist(own.tensors[path].cpu().float(), tensor.float()).nan_to_num(torch.inf)) ** 2
            size += float(tensor.float().norm()) ** 2
    return float((difference / size) ** 0.5) if size else 0.0
