"""One member's part in the protocol: hold a lease, and move from generation to generation."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from rdzv.base import addresses
from rdzv.base.console import Waiting, say
from rdzv.base.errors import GenerationBroken, RdzvError, Unreachable
from rdzv.base.identity import listing
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.membership import decisions
from rdzv.membership.mirror import EtcdMirror
from rdzv.membership.records import Generation, Member, Role, View

BEATS_PER_LEASE = 8
POLL_SECONDS = 0.05


def new_id() -> str:
    return secrets.token_hex(6)


class Session:
    def __init__(self, mirror: EtcdMirror, role: Role, member: Member, lease_seconds: int) -> None:
        self.mirror = mirror
        self.role: Role = role
        self.member = member
        self.generation: Generation | None = None  # the one that this member is in, or was in last
        self.lease = 0
        self._lease_seconds = lease_seconds
        self._published: Member | None = None
        self._updating = threading.Lock()
        self._publishing = threading.Lock()
        self._waiting = Waiting()  # a spare's wait is interrupted now and then, and is still the same wait
        self._trouble: RdzvError | None = None
        self._steady_since = self._heard_at = time.monotonic()
        self.closed = threading.Event()
        start_thread(self._keep_beating, "rdzv-heartbeat")

    @property
    def view(self) -> View:
        return self.mirror.view(self.role)

    @property
    def steady_seconds(self) -> float:
        """How long etcd has answered without a break. Just after one, a missing member means little."""
        return 0.0 if self._trouble else time.monotonic() - self._steady_since

    @property
    def troubled_seconds(self) -> float:
        """How long etcd has not answered."""
        return time.monotonic() - self._heard_at if self._trouble else 0.0

    @property
    def is_in_shown_generation(self) -> bool:
        return self._is_mine(self.view)

    def update(self, **changes: object) -> None:
        """Change this member's record. Safe from any thread, and never waits for etcd."""
        with self._updating:
            self.member = self.member.model_copy(update=changes)

    def publish(self) -> None:
        """Write the record now, and not only at the next heartbeat."""
        with self._publishing:
            member = self.member
            if self.lease and member != self._published:
                self.mirror.publish(self.role, member, self.lease)
                self._published = member

    def next_generation(
        self, last_call_over: Callable[[], bool], give_up: Callable[[], bool], on_wait: Callable[[decisions.Wait], None]
    ) -> Generation | None:
        """Leave the present generation and wait for a seat in another. None once `give_up` is true."""
        refused_since: float | None = None
        while not give_up():
            try:
                decision = self._advance(last_call_over())
            except Unreachable as error:
                decision = decisions.Wait(f"{error} Still trying.")
            if isinstance(decision, decisions.Join):
                self.generation, self._waiting = decision.generation, Waiting()
                return self.generation
            if isinstance(decision, decisions.Wait):
                on_wait(decision)
                self._waiting.because(decision.reason)
            if isinstance(decision, decisions.TurnedAway):
                refused_since = refused_since or time.monotonic()
                # The other run may have been killed a moment ago; then its leases are about to lapse.
                if time.monotonic() - refused_since > self._lease_seconds + 1:
                    raise RdzvError(
                        f"This node was turned away, as it differs from the live run on {decision.by.name}:"
                        f"{listing(decision.differences)}"
                        "Make them the same, or start a run of your own with another --rdzv_id."
                    )
            else:
                refused_since = None
            self.mirror.wait_for_change(POLL_SECONDS)
        return None

    def scale_up(self, present: Generation, give_up: Callable[[], bool]) -> Generation | None:
        """Agree on a successor that lets newcomers in, without ending `present`. None if there is no call for one."""
        while not give_up():
            view = self.view
            if decisions.is_growing(view, present):
                self.generation = view.generation
                return self.generation
            if not (view.generation == present and decisions.has_newcomer(view, present)):
                break
            members = decisions.seat(view).ranked
            newcomers = tuple(id_ for id_ in members if id_ not in present.members)
            grown = Generation(id=new_id(), parent=present.id, members=members, newcomers=newcomers)
            with suppress(Unreachable):
                self.mirror.replace(self.role, view, grown)
            self.mirror.wait_for_change(POLL_SECONDS)
        return None

    def cancel_scale_up(self, present: Generation, give_up: Callable[[], bool]) -> None:
        """Mark the successor broken, however long etcd takes to answer."""
        while not give_up() and ((view := self.view).generation is None or decisions.is_growing(view, present)):
            with suppress(Unreachable):
                self.publish()
                self.mirror.mark_broken(self.role, view)
            self.mirror.wait_for_change(POLL_SECONDS)

    def check_forming(self, generation: Generation) -> None:
        """Raise unless every member can still turn up."""
        view = self.view
        if view.generation is None or decisions.is_replaced(view, generation):
            raise GenerationBroken("another member moved on")
        if decisions.lapsed(view, generation):
            raise GenerationBroken("a member left")

    def finish(self, outcome: str = "") -> None:
        """Record that the work is done, for peers, spares and late arrivals."""
        view = self.view
        for _ in range(20):  # the others may be regrouping, and win a few swaps
            last = view.generation or Generation(id=new_id(), parent=None, members=())
            if last.state == "finished" and self._is_mine(view):
                return
            # Members that are still at work must see their own generation end, not a stranger's begin.
            id_ = last.id if self._is_mine(view) else new_id()
            update = {"state": "finished", "outcome": outcome, "id": id_}
            try:
                if self.mirror.replace(self.role, view, last.model_copy(update=update)):
                    return
            except Unreachable:
                return
            self.mirror.wait_for_change(POLL_SECONDS)
            view = self.view

    def close(self) -> None:
        if not self.closed.is_set():
            self.closed.set()
            with suppress(RdzvError):
                self.mirror.etcd.revoke(self.lease, timeout=timeouts.etcd_revoke)
                if self._is_mine(view := self.view):
                    self.mirror.mark_broken(self.role, view)
            self.mirror.close()

    def _is_mine(self, view: View) -> bool:
        return bool(self.generation and view.generation and view.generation.id == self.generation.id)

    def _advance(self, last_call_over: bool) -> decisions.Decision:
        if self._trouble:
            raise self._trouble
        self.publish()  # first, so that whoever forms the next generation knows whom we blame
        view = self.view
        shown = view
        if self._is_mine(view) and view.generation and view.generation.state == "open":
            view = replace(view, generation=view.generation.model_copy(update={"state": "broken"}))
        decision = decisions.decide(view, self.member.id, last_call_over=last_call_over)
        is_spare = isinstance(decision, decisions.Wait) and decision.is_spare  # its record changes all the time
        if view.members.get(self.member.id) != self.member and not is_spare:
            decision = decisions.Wait("Registering with etcd.")
        if isinstance(decision, decisions.Form):
            parent = view.generation.id if view.generation else None
            self.mirror.replace(self.role, view, Generation(id=new_id(), parent=parent, members=decision.members))
        elif view is not shown:
            self.mirror.mark_broken(self.role, shown)  # a successor would have said so too
        return decision

    def _keep_beating(self) -> None:
        while not self.closed.is_set():
            try:
                self._beat()
                self._trouble, self._heard_at = None, time.monotonic()
            except RdzvError as error:
                if not self._trouble:  # time in which this thread could not run is not etcd's silence
                    self._heard_at = max(self._heard_at, time.monotonic() - self._lease_seconds)
                self._trouble = Unreachable(str(error))
                self._steady_since = time.monotonic()
                self.mirror.reconnect()
            self.closed.wait(self._lease_seconds / BEATS_PER_LEASE)

    def _beat(self) -> None:
        etcd = self.mirror.etcd
        if has_lost_address := addresses.is_lost(self.member.address):
            etcd.access.forget_connections()
        alive = self.lease and etcd.keep_alive(self.lease, timeout=max(1, self._lease_seconds / 2))
        if self.closed.is_set():
            return
        lease = self.lease if alive else etcd.grant(self._lease_seconds)
        if has_lost_address or self._trouble:
            self._follow_address()
        if not alive:
            with self._publishing:
                self.lease, self._published = lease, None
            self._steady_since = time.monotonic()
        self.publish()
        view = self.view
        if self.generation and view.generation is None:
            self.mirror.replace(self.role, view, self.generation)  # etcd lost its data; the run need not notice

    def _follow_address(self) -> None:
        """Only once etcd has answered: until then, the route to it may lead through any adapter."""
        with suppress(OSError):
            address = addresses.present_address(self.mirror.etcd.endpoint.host)
            if address != self.member.address:
                self.mirror.etcd.access.forget_connections()
                self.mirror.reconnect()
                self._steady_since = time.monotonic()
                self.update(address=address)
                if self.role == "workers":
                    say(f"This node's address is now {address}.")
