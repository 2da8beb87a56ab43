"""Where a worker's groups come from. This is the plain case: one process, with no launcher."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from rdzv.base.identity import Identity
from rdzv.client.hub import Hub
from rdzv.group.base import Alone, Group
from rdzv.health.watchdog import Watchdog
from rdzv.worker.cluster.standby import Standby
from rdzv.worker.settings import SweepJob
from rdzv.worker.status import WorkerStatus
from rdzv.worker.workload import Workload


@dataclass(frozen=True)
class WorkerInfo:
    """What a cluster needs to know of its worker."""

    identity: Identity
    device: torch.device
    outcome: str  # names this run at this length
    sweep: SweepJob | None
    watchdog: Watchdog
    status: WorkerStatus
    is_leaving: Callable[[], bool]
    on_long_wait: Callable[[], None]
    workload: Workload | None = None  # if it may be put on standby
    finished: tuple[str, ...] = ()  # earlier runs of its script


class Cluster:
    rdzv_id: str | None = None
    hub: Hub | None = None
    standby: Standby | None = None

    def enter(self, worker: WorkerInfo) -> None:
        """Make this worker known to the others."""

    def next_group(self) -> Group | None:
        """Wait for a place in a new group. None if the worker is leaving, the run is over, or `standby` has a chore."""
        return Alone()

    def abandon(self) -> None:
        """The present group has failed."""

    def must_meet(self) -> bool:
        """Whether others are at work, so that this worker cannot judge from a checkpoint that the run is over."""
        return False

    def has_room(self, nodes: int) -> bool:
        """Whether another node could join so many."""
        return False

    def why_all_train(self) -> str:
        """Why no slow node of the present group can go on standby, if the user could change that."""
        return ""

    def tend_successor(self) -> bool:
        """Have a group with any newcomers form behind the training. True once it has. Never waits."""
        return False

    def take_successor(self) -> Group:
        """Once every worker has it."""
        raise NotImplementedError

    def was_dropped(self) -> bool:
        """Whether the present group has been given up. Asked at every step; never waits."""
        return False

    def wants_new_group(self) -> bool:
        """Whether one might do without the relay, or without a slow node. Asked at every step; never waits."""
        return False

    def is_ordered_to_leave(self) -> bool:
        """By `rdzv stop`. Asked at every step; never waits."""
        return False

    def reporting_departure(self, has_work_to_hand_over: bool) -> AbstractContextManager[None]:
        """Lets `rdzv stop` and the spares follow a worker that is leaving, also after `close`."""
        return nullcontext()

    def wait_for_leavers(self, step: int) -> int:
        """Until no worker that is leaving has a later step to deliver. Gives the highest that one had, or `step`."""
        return step

    def has_ended(self) -> bool:
        return False

    def finish(self) -> None:
        """Tell the others that the run is complete and stored."""

    def close(self) -> None:
        """Leave."""
