"""Gathering what a worker can know of the peers that it waits for, and acting on the verdict."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence

from rdzv.base.errors import GenerationBroken
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.health.activity import Activities
from rdzv.health.causes import probe_endpoint
from rdzv.health.probe_server import ProbeFailure
from rdzv.health.prober import Finding, Prober, Target
from rdzv.health.verdict import Evidence, PeerEvidence, is_hung, judge
from rdzv.health.watchdog import Watchdog
from rdzv.membership import decisions
from rdzv.membership.records import Fault, Generation, Member
from rdzv.membership.session import Session

SILENCES_BEFORE_VERDICT = 3  # while a group forms, where a wrong verdict only costs a detour
REVIEW_EVERY_SECONDS = 0.25
LEASES_OF_THE_DEAD = 3  # a peer that keeps its lease for so long after a reset has put up a firewall


class Monitor:
    def __init__(
        self,
        session: Session,
        watchdog: Watchdog,
        lease_seconds: int,
        *,
        run_has_ended: Callable[[], bool],
        is_leaving: Callable[[], bool],
    ) -> None:
        self._session = session
        self._watchdog = watchdog
        self._activities = Activities(session, watchdog)
        self._run_has_ended = run_has_ended
        self._is_leaving = is_leaving
        self._lease_seconds = lease_seconds
        self._prober = Prober()
        self._absent_at: dict[str, float] = {}
        self._backoff_until = 0.0
        self._closed = threading.Event()
        start_thread(self._keep_reviewing, "rdzv-review")

    def unreached(self, members: Sequence[Member], check: Callable[[], None]) -> dict[str, ProbeFailure]:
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
        """Called again and again while this worker waits for its peers. Raises if the wait cannot end well."""
        if verdict := judge(self._evidence(generation, members, waited_seconds, is_direct)):
            for member_id, fault in verdict.blames.items():
                self.blame([member_id], fault)
            raise GenerationBroken(verdict.reason)

    def blame(self, member_ids: Iterable[str], fault: Fault) -> None:
        self._session.update(blames={**self._session.member.blames, **dict.fromkeys(member_ids, fault)})

    def back_off_newcomers(self, scale_up: Generation) -> None:
        """Gloo failed though probes pass. The newcomers then wait a while, so that the rest can train."""
        is_new = self._session.member.id in scale_up.newcomers
        if others := [id_ for id_ in scale_up.members if (id_ in scale_up.newcomers) != is_new]:
            self._backoff_until = time.monotonic() + timeouts.backoff
            self.blame(set(others) - self._session.member.blames.keys(), "unreachable")

    def close(self) -> None:
        self._closed.set()
        self._prober.close()
        self._activities.close()

    @property
    def _leases_count(self) -> bool:
        return self._session.steady_seconds > self._lease_seconds

    def _evidence(
        self, generation: Generation, members: Sequence[Member], waited_seconds: float, is_direct: bool
    ) -> Evidence:
        session, view = self._session, self._session.view
        peers, moved = [], None
        if waited_seconds >= timeouts.probe_after:
            since = time.monotonic() - waited_seconds if is_direct else None
            peers = [self._evidence_on(peer, generation, since) for peer in self._others(members)]
            now = view.members | {session.member.id: session.member}
            moved = next((each.name for each in members if now.get(each.id, each).address != each.address), None)
        return Evidence(
            waited_seconds,
            peers,
            self._watchdog.history,
            is_direct=is_direct,
            is_replaced=self._run_has_ended() or decisions.is_replaced(view, generation),
            is_leaving=self._is_leaving(),
            moved=moved,
            coordinator_silent_seconds=session.troubled_seconds,
            relay_is_unreachable=bool(session.member.aside),
            leases_count=self._leases_count,
        )

    def _evidence_on(self, peer: Member, generation: Generation, since: float | None) -> PeerEvidence:
        finding = self._probe(peer, since)
        return PeerEvidence(
            peer.id,
            peer.name,
            probe=finding.state if finding else None,
            activity=self._activities.of(peer.id),
            lease_has_lapsed=peer.id not in self._session.view.members,
            has_given_up=finding is not None and finding.abandoned == generation.id,
        )

    def _others(self, members: Iterable[Member]) -> list[Member]:
        return [member for member in members if member.id != self._session.member.id]

    def _probe(self, peer: Member, since: float | None = None) -> Finding | None:
        """By default, a finding counts if neither side has been away from etcd since, as with a pulled cable."""
        if since is None:
            since = max(time.monotonic() - self._session.steady_seconds, self._absent_at.get(peer.id, 0))
        return self._prober.ask(self._target(peer), since)

    def _target(self, peer: Member) -> Target:
        me = self._session.member
        endpoint = probe_endpoint(peer, me, self._session.mirror.etcd.endpoint.host)
        return Target(peer.id, endpoint, peer.node, endpoint._replace(port=peer.node_port), me.address)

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
            return is_hung(self._activities.of(member_id), self._watchdog.history)
        if fault == "gone":
            return member_id in self._prober.died_at
        return not self.answers(member_id) or time.monotonic() < self._backoff_until
