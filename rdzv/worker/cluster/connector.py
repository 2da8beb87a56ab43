"""Making a group of a generation: directly where its workers can, and else through the hub's relay."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from pydantic import BaseModel

from rdzv.base import addresses
from rdzv.base.console import Waiting
from rdzv.base.errors import Cause, GenerationBroken
from rdzv.base.timeouts import timeouts
from rdzv.client.hub import Hub
from rdzv.group.base import Alone, Group
from rdzv.group.gloo import CannotConnect, GlooGroup
from rdzv.group.relay import RelayGroup
from rdzv.group.systems import mixed_systems
from rdzv.group.torch_store import TorchStore
from rdzv.group.transports import Offer, Transports
from rdzv.health.causes import causes
from rdzv.health.hub_watch import HubWatch
from rdzv.health.monitor import Monitor
from rdzv.health.probe_server import ProbeFailure
from rdzv.membership import decisions
from rdzv.membership.generation_store import GenerationStore
from rdzv.membership.records import Generation, Member
from rdzv.membership.session import Session

GLOO_RETRY_FACTOR = 10  # a try that fails stops the training until Gloo's timeout


def _never() -> bool:
    return False


@dataclass(frozen=True)
class Connected:
    """A generation whose workers have met."""

    generation: Generation
    members: list[Member]
    group: Group
    fastest: Callable[[], Group]  # not for a thread: two NCCL groups at work on one GPU can deadlock
    can_leave_relay: Callable[[], bool] = _never  # whether this worker's reason for the relay has passed


class _Introduction(BaseModel):
    """What each worker tells the others before they connect."""

    offer: Offer
    unreached: dict[str, ProbeFailure]
    gloo_failed: bool


class Connector:
    def __init__(self, session: Session, monitor: Monitor, transports: Transports, hub: Hub | None) -> None:
        self._session = session
        self._monitor = monitor
        self._transports = transports
        self._relay = HubWatch(session, hub) if hub else None
        self._gloo_failed_among: set[str] = set()
        self._gloo_retry_at = 0.0
        self._gloo_failures = 0

    def connect(self, generation: Generation, called_off: threading.Event | None = None) -> Connected:
        session, view = self._session, self._session.view
        if decisions.lapsed(view, generation):
            raise GenerationBroken("a member left")
        members = [view.members[id_] for id_ in generation.members]
        if self._relay:
            self._relay.is_needed = False
        if len(members) == 1:
            return Connected(generation, members, Alone(), Alone)

        waiting = Waiting(quiet_seconds=30)

        def check(seconds: float, is_direct: bool) -> None:
            self._monitor.check(generation, members, seconds, is_direct)
            if seconds > 1:
                waiting.because("Waiting for the other workers, which are alive but slow.")

        def check_forming(seconds: float, is_direct: bool) -> None:
            session.check_forming(generation)
            if called_off and called_off.is_set():
                raise GenerationBroken("it was called off")
            check(seconds, is_direct)

        # Gloo's own connecting has a timeout, so first wait until everyone is ready for it.
        started = time.monotonic()
        keys = GenerationStore(session, generation, lambda: check_forming(time.monotonic() - started, is_direct=False))
        own = self._introduce(members, keys.check)
        introductions = [_Introduction.model_validate_json(each) for each in keys.exchange(own.model_dump_json())]
        rank, nodes = generation.members.index(session.member.id), [member.node for member in members]
        if obstacles := _obstacles(members, introductions):
            why = "\n".join(map(str, obstacles))
            if not self._relay:
                self._transports.announce(f"{why}\nUnder `make etcd`, its relay would let these nodes work together.")
                raise GenerationBroken("the workers cannot all reach each other")
            self._relay.require()
            check(0, is_direct=False)
            relay = RelayGroup(self._relay.hub, generation.id, rank, nodes, partial(check, is_direct=False))
            return Connected(
                generation, members, relay, partial(self._announced, relay, why), self._can_leave_relay(members, own)
            )

        address = addresses.address_among(session.member.address, [member.address for member in members])
        store, offers = TorchStore(keys), [each.offer for each in introductions]
        try:
            gloo = GlooGroup(store, rank, nodes, address, partial(check_forming, is_direct=True))
        except CannotConnect:
            self._note_gloo_failure(generation)
            raise
        gloo.check = partial(check, is_direct=True)
        return Connected(generation, members, gloo, partial(self._transports.fastest, gloo, offers, store, gloo.check))

    def close(self) -> None:
        if self._relay:
            self._relay.close()

    def _introduce(self, members: Sequence[Member], check: Callable[[], None]) -> _Introduction:
        unreached = {} if mixed_systems(members) else self._monitor.unreached(members, check)
        if not self._relay:
            self._monitor.blame(unreached, "unreachable")
        failed = time.monotonic() < self._gloo_retry_at and self._gloo_failed_among <= {each.id for each in members}
        return _Introduction(offer=self._transports.offer, unreached=unreached, gloo_failed=failed)

    def _announced(self, relay: Group, why: str) -> Group:
        self._transports.announce(f"Using the relay on the coordinator, which is slower than a direct group: {why}")
        return relay

    def _can_leave_relay(self, members: Sequence[Member], own: _Introduction) -> Callable[[], bool]:
        def has_passed() -> bool:
            gloo_may_retry = not own.gloo_failed or time.monotonic() > self._gloo_retry_at
            return gloo_may_retry and all(map(self._monitor.answers, own.unreached))

        return has_passed if (own.unreached or own.gloo_failed) and not mixed_systems(members) else _never

    def _note_gloo_failure(self, generation: Generation) -> None:
        if not self._relay:
            self._monitor.back_off_newcomers(generation)
            return
        self._gloo_failed_among = set(generation.members)
        self._gloo_retry_at = time.monotonic() + timeouts.gloo_retry * GLOO_RETRY_FACTOR**self._gloo_failures
        self._gloo_failures = min(self._gloo_failures + 1, 2)


def _obstacles(members: Sequence[Member], introductions: Sequence[_Introduction]) -> list[Cause]:
    if mixed := mixed_systems(members):
        return [mixed]
    found = causes(members, [each.unreached for each in introductions])
    if not found and any(each.gloo_failed for each in introductions):
        fix = "It will be tried again. If this lasts, let Python through each firewall on every port."
        return [Cause("Gloo could not connect the workers, though they reach each other", fix)]
    return found
