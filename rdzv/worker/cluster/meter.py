"""Keeping a worker's `Speed` in its record. A spare times itself and its links; one that trains has its steps."""

import time
from collections.abc import Collection
from concurrent.futures import Future
from functools import partial
from math import inf

from rdzv.base.threads import in_background
from rdzv.base.timeouts import timeouts
from rdzv.client.hub import Hub
from rdzv.membership.decisions import Seating
from rdzv.membership.records import Link, Member, Speed
from rdzv.membership.session import Session
from rdzv.worker.cluster.link_timer import time_links
from rdzv.worker.workload import Workload

MOST_PEERS_TIMED = 3
FIRST_LINK_SECONDS, LATER_LINK_SECONDS = 0.1, 1  # the first time, the run may be waiting for the result
MOST_BUSY_FRACTION = 0.05  # of a spare's time, in the timed passes of dry runs
NOTABLE_CHANGE, LARGE_CHANGE = 0.02, 0.25  # every member reads each new record
OLDEST_RECORD_SECONDS = 10


class Meter:
    def __init__(self, session: Session, hub: Hub, workload: Workload) -> None:
        self._session = session
        self._hub = hub
        self._workload = workload
        self._links: dict[str, Link] | None = None
        self._timing_links: Future[dict[str, Link]] | None = None
        self._links_due = self._dry_run_due = self._published_at = -inf
        self._in_line_since: float | None = None

    def ran_dry(self, seconds: float) -> None:
        self._dry_run_due = time.monotonic() + max(timeouts.dry_run_interval, seconds / MOST_BUSY_FRACTION)

    def joined(self, nodes: Collection[str]) -> None:
        """A node that was left out times its own link from now on. So would this one, at once."""
        self._links_due = self._dry_run_due = -inf
        self._published_at = -inf  # a heal has moved its step
        if self._links:
            self._links = {node: link for node, link in self._links.items() if node in nodes or link.is_relayed}

    @property
    def dry_run_is_due(self) -> bool:
        return time.monotonic() >= self._dry_run_due

    def tend_links(self, seating: Seating) -> None:
        """Time them, if that is due. At first, nodes take turns by seniority, so that no two time one link at once."""
        now, me = time.monotonic(), self._session.member
        if self._timing_links:
            if self._timing_links.done():
                self._links, self._timing_links = self._timing_links.result(), None
                self._links_due = now + timeouts.link_timing_interval
            return
        if now < self._links_due:
            return
        ahead = seating.candidates[: [each.id for each in seating.candidates].index(me.id)]
        peers = list({each.node: each for each in ahead}.values())
        if not peers or any(each.node == me.node for each in peers):
            self._links = {}
            return
        self._in_line_since = self._in_line_since or now
        is_turn = all(map(seating.has_timed_links, ahead)) or now - self._in_line_since > timeouts.timing_others
        if self._links and me.id not in seating.sitting:
            self._start(peers[:1], LATER_LINK_SECONDS)
        elif is_turn:
            self._start(peers[:MOST_PEERS_TIMED], FIRST_LINK_SECONDS)

    def publish(self, generation: str | None, excess_seconds: float) -> None:
        """`generation` is the one in which this worker trains."""
        workload, old, now = self._workload, self._session.member.speed, time.monotonic()
        if not (old and workload.shares_the_batch):
            self._session.update(speed=None)
            return
        timing = workload.timing
        new = Speed(
            **timing._asdict(),
            measured_in=generation if timing.step_seconds else None,
            excess_seconds=excess_seconds,
            step=workload.step,
            state_bytes=workload.state_bytes,
            links=self._links,
        )
        is_news = _outline(new) != _outline(old) or (not generation and new.step != old.step)
        drift = max(abs(one - other) for one, other in zip(_times(new), _times(old), strict=True))
        change, age = drift / (new.step_seconds or new.batch_seconds or 1), now - self._published_at
        if is_news or change > LARGE_CHANGE or age > (1 if change > NOTABLE_CHANGE else OLDEST_RECORD_SECONDS):
            self._session.update(speed=new)
            self._published_at = now

    def _start(self, peers: list[Member], seconds: float) -> None:
        self._timing_links = in_background(partial(time_links, self._session, self._hub, peers, seconds), "rdzv-links")


def _outline(speed: Speed) -> tuple[object, ...]:
    return bool(speed.batch_seconds), speed.links, speed.measured_in, speed.state_bytes


def _times(speed: Speed) -> tuple[float, ...]:
    return speed.batch_seconds, speed.step_seconds or 0, speed.excess_seconds
