"""Judging the peers that a worker waits for."""

import threading
import time
from collections.abc import Iterable

from rdzv import addresses
from rdzv.errors import GenerationBroken
from rdzv.membership import decisions
from rdzv.membership.records import Generation, Member
from rdzv.membership.session import Session
from rdzv.replica.probes import Finding, Prober

PROBE_AFTER_SECONDS = 0.1
FORGIVE_EVERY_SECONDS = 0.25
GRUDGE_SECONDS = 10

_FAULTS = {"gone": "is gone", "hung": "hangs in its own code", "unreachable": "cannot be reached"}


class Peers:
    def __init__(self, session: Session, prober: Prober) -> None:
        self._session = session
        self._prober = prober
        self._unforgiven_until = 0.0
        self._closed = threading.Event()
        threading.Thread(target=self._keep_forgiving, name="rdzv-forgive", daemon=True).start()

    def check(self, generation: Generation, members: Iterable[Member], waited_seconds: float) -> None:
        """Raise if one of the members will not come, and blame it."""
        if waited_seconds < PROBE_AFTER_SECONDS:
            return
        since = time.monotonic() - waited_seconds
        lapsed = decisions.lapsed(self._session.view, generation)
        for peer in members:
            finding = None if peer.id == self._session.member.id else self._probe(peer, since)
            if finding is None:
                continue
            if finding.state in ("gone", "hung", "unreachable"):
                self._session.blame({**self._session.member.blames, peer.id: finding.state})
                raise GenerationBroken(f"{peer.name} {_FAULTS[finding.state]}")
            if finding.state == "silent" and peer.id in lapsed:
                raise GenerationBroken(f"{peer.name} has gone silent")
            if finding.abandoned == generation.id:
                raise GenerationBroken(f"{peer.name} lost a peer")

    def blame_across_the_door(self, growth: Generation) -> None:
        """Gloo failed though probes may pass. The newcomers then wait a while, so that the rest can train."""
        is_new = self._session.member.id in growth.newcomers
        others = [id_ for id_ in growth.members if (id_ in growth.newcomers) != is_new]
        if others:
            self._unforgiven_until = time.monotonic() + GRUDGE_SECONDS
            self._session.blame({**dict.fromkeys(others, "unreachable"), **self._session.member.blames})

    def close(self) -> None:
        self._closed.set()

    def _probe(self, peer: Member, since: float) -> Finding | None:
        on_coordinator = addresses.is_loopback(peer.address) and not addresses.is_loopback(self._session.member.address)
        host = self._session.board.etcd.endpoint.host if on_coordinator else peer.address
        return self._prober.ask(peer.id, addresses.Endpoint(host, peer.port), since)

    def _keep_forgiving(self) -> None:
        """Take a blame back once the peer has left, or is well again and can return."""
        while not self._closed.wait(FORGIVE_EVERY_SECONDS):
            members = self._session.view.members
            for id_ in self._session.member.blames:
                finding = self._probe(members[id_], time.monotonic() - 5) if id_ in members else None
                is_well = finding and finding.state == "well" and time.monotonic() > self._unforgiven_until
                if id_ not in members or is_well:
                    self._session.blame(
                        {key: fault for key, fault in self._session.member.blames.items() if key != id_}
                    )
