"""Where a Replica's groups come from. This is the plain case: one process, with no launcher."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass

from rdzv.group.base import Alone, Group
from rdzv.hub.client import Hub
from rdzv.identity import Identity
from rdzv.replica.watchdog import Watchdog


@dataclass(frozen=True)
class Worker:
    """What a cluster needs to know of its Replica."""

    identity: Identity
    outcome: str  # names this run at this length
    watchdog: Watchdog
    is_leaving: Callable[[], bool]
    on_long_wait: Callable[[], None]


class Cluster:
    rdzv_id: str | None = None
    hub: Hub | None = None

    def enter(self, worker: Worker) -> None:
        """Make this worker known to the others."""

    def next_group(self) -> Group | None:
        """Wait for a place in a new group. None if the worker is leaving, or the others have finished the run."""
        return Alone()

    def abandon(self) -> None:
        """The present group has failed."""

    def must_meet(self) -> bool:
        """Whether others are at work, so that this worker cannot judge from a checkpoint that the run is over."""
        return False

    def wants_regroup(self) -> bool:
        """Asked at every step, so it never waits."""
        return False

    def was_dropped(self) -> bool:
        return False

    def has_ended(self) -> bool:
        return False

    def finish(self) -> None:
        """Tell the others that the run is complete and stored."""

    def close(self) -> None:
        """Leave."""


def worker_name() -> str:
    several = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
    return socket.gethostname() + (f"/{os.environ['LOCAL_RANK']}" if several else "")
