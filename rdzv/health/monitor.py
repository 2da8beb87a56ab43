"""Judging the peers that a worker waits for."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence

from rdzv.base.errors import GenerationBroken
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.health.activity import Hangs
from rdzv.health.causes import probe_endpoint
from rdzv.health.probe_server import Failure
from rdzv.health.prober import Finding, Prober, Target
from rdzv.membership import decisions
from rdzv.membership.records import Fault, Generation, Member
from rdzv.membership.session import Session

SILENCES_BEFORE_VERDICT = 3  # while a group forms, where a wrong verdict only costs a detour
REVIEW_EVERY_SECONDS = 0.25
LEASES_OF_THE_DEAD = 3  # a peer that keeps its lease for so long after a reset has put up a firewall


class Peers:
    def __init__(self, session: Session, hangs: Hangs, lease_seconds: int) -> None:
        self._session = session
        self._hangs = hangs
        self._lease_seconds = lease_seconds
        self._prober = Prober()
        self._absent_at: dict[str, float] = {}
        self._unforgiven_until = 0.0
        self._closed = threading.Event()
        start_thread(self._keep_reviewing, "rdzv-review")

    def unreached(self, members: Sequence[Member], check: Callable[[], None]) -> dict[str, Failure]:
        """Those that this worker cannot connect to. It waits only for peers that are new to it, or in doubt."""
        while True:
            findings = {peer.id: self._probe(peer) for peer in self._others(members) if not self.answers(peer.id)}
            if all(
                each and (each.state != "silent" or each.silences >= SILENCES_BEFORE_VERDICT)
                for each in findings.values()
            ):
                return {id_: each.failure for id_, each in findings.items() if each and each.failure}
            check()
            time.sleep(0.002)

    def answers(self, member_id: str) -> bool:
        peer = self._session.view.members.get(member_id)
        return bool(peer and self._prober.answers(self._target(peer)))

    def check(self, generation: Generation, members: Sequence[Member], waited_seconds: float, is_direct: bool) -> None:
        """Raise if one of the members will not come. Unless the group `is_direct`, they need not reach each other."""
        if waited_seconds < timeouts.probe_after:
            return
        view, me = self._session.view, self._session.member
        for member in members:
            if (me if member.id == me.id else view.members.get(member.id, member)).address != member.address:
                raise GenerationBroken(f"{member.name} has a new address")
        lapsed = decisions.lapsed(view, generation)
        for peer in self._others(members):
            if self._hangs.is_hung(peer.id):
                self.blame([peer.id], "hung")
                raise GenerationBroken(f"{peer.name} hangs in its own code")
            finding = self._probe(peer, time.monotonic() - waited_seconds if is_direct else None)
            state = finding.state if finding else None
            if state == "gone":
                self.blame([peer.id], "gone")
                raise GenerationBroken(f"{peer.name} is gone")
            if state == "unreachable" and is_direct:
                raise GenerationBroken(f"{peer.name} cannot be reached")
            if peer.id in lapsed and (state == "silent" if is_direct else self._leases_count):
                raise GenerationBroken(f"{peer.name} has gone silent")
            if finding and finding.abandoned == generation.id:
                raise GenerationBroken(f"{peer.name} lost a peer")

    def blame(self, member_ids: Iterable[str], fault: Fault) -> None:
        self._session.update(blames={**self._session.member.blames, **dict.fromkeys(member_ids, fault)})

    def blame_across_the_door(self, growth: Generation) -> None:
        """Gloo failed though probes pass. The newcomers then wait a while, so that the rest can train."""
        is_new = self._session.member.id in growth.newcomers
        if others := [id_ for id_ in growth.members if (id_ in growth.newcomers) != is_new]:
            self._unforgiven_until = time.monotonic() + timeouts.backoff
            self.blame(set(others) - self._session.member.blames.keys(), "unreachable")

    def close(self) -> None:
        self._closed.set()
        self._prober.close()

    @property
    def _leases_count(self) -> bool:
        return self._session.steady_seconds > self._lease_seconds

    def _others(self, members: Iterable[Member]) -> list[Member]:
        return [member for member in members if member.id != self._session.member.id]

    def _probe(self, peer: Member, since: float | None = None) -> Finding | None:
        """By default, a finding counts if neither side has been away from etcd since, as with a pulled cable."""
        if since is None:
            since = max(time.monotonic() - self._session.steady_seconds, self._absent_at.get(peer.id, 0))
        return self._prober.ask(self._target(peer), since)

    def _target(self, peer: Member) -> Target:
        me = self._session.member
        door = probe_endpoint(peer, me, self._session.mirror.etcd.endpoint.host)
        return Target(peer.id, door, peer.node, door._replace(port=peer.node_port), me.address)

    def _keep_reviewing(self) -> None:
        """Keep probing the peers in doubt, and take a blame back once its peer has left, or can return."""
        while not self._closed.wait(REVIEW_EVERY_SECONDS):
            members, now = self._session.view.members, time.monotonic()
            for id_ in list(self._prober.latest):
                if id_ not in members:
                    self._absent_at[id_] = now
                elif not self.answers(id_) and self._leases_count:
                    self._probe(members[id_])
            # Windows resets all of its own connections when its cable is pulled, and then etcd is away too.
            trusted_seconds = min(self._session.steady_seconds, LEASES_OF_THE_DEAD * self._lease_seconds)
            for id_, died_at in list(self._prober.died_at.items()):
                if now - died_at > trusted_seconds:
                    self._prober.died_at.pop(id_, None)
            blames = self._session.member.blames
            if over := [id_ for id_, fault in blames.items() if id_ not in members or not self._holds(id_, fault)]:
                self._session.update(
                    blames={id_: fault for id_, fault in self._session.member.blames.items() if id_ not in over}
                )

    def _holds(self, member_id: str, fault: Fault) -> bool:
        if fault == "hung":
            return self._hangs.is_hung(member_id)
        if fault == "gone":
            return member_id in self._prober.died_at
        return not self.answers(member_id) or time.monotonic() < self._unforgiven_until
