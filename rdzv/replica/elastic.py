"""Under our torchrun handler: the workers form generations among themselves, in etcd, without restarting."""

import sys
import threading
import time
from functools import partial

from rdzv import addresses
from rdzv.console import Waiting, count, say
from rdzv.errors import GenerationBroken
from rdzv.etcd import Etcd
from rdzv.group.base import Alone, Group
from rdzv.group.gloo import GlooGroup
from rdzv.hub.client import Hub, patiently
from rdzv.launch import DEFAULT_ID, Launch
from rdzv.membership import decisions
from rdzv.membership.records import Generation, Member
from rdzv.membership.session import Session, connect, new_id
from rdzv.membership.space import Space
from rdzv.replica.cluster import Cluster, Worker, worker_name
from rdzv.replica.probes import Finding, Prober, Responder
from rdzv.store import SpaceStore

LAST_CALL_SECONDS = 5  # how long the first worker waits for those that are still starting
PROBE_AFTER_SECONDS = 0.1
LONG_WAIT_SECONDS = 1
LEAVER_PATIENCE_SECONDS = 10

_FAULTS = {"gone": "is gone", "hung": "hangs in its own code", "unreachable": "cannot be reached"}


class ElasticCluster(Cluster):
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.rdzv_id = None if launch.rdzv_id == DEFAULT_ID else launch.rdzv_id
        etcd = Etcd(launch.access)
        self._board = connect(etcd, launch.rdzv_id, on_wait=lambda _: None)
        if patiently(etcd.has_hub):
            self.hub = Hub(launch.access, etcd.endpoint)
        else:
            say("No hub, as `rdzv serve` did not start this etcd: checkpoints and curves stay on the nodes.")
        # With a hub, its checkpoint tells whether an earlier run is complete. The user may have removed that run.
        earlier = self._board.view("workers").generation
        self._outdated_end = earlier.id if self.hub and earlier and earlier.state == "finished" else None
        self._peers: dict[str, Member] = {}
        self._abandoned: str | None = None
        self._closed = threading.Event()

    def enter(self, worker: Worker) -> None:
        self._worker = worker
        launch, id_ = self._launch, new_id()
        address = addresses.own_address(self._board.etcd.endpoint.host)
        self._responder = Responder(id_, address, lambda: (worker.watchdog.activity(), self._abandoned))
        self._prober = Prober(worker.watchdog.is_hung)
        # Gloo's transport on Linux cannot talk to the one on Windows and macOS; both sides would just time out.
        system = {"system": "Linux or WSL2" if sys.platform == "linux" else "Windows or macOS"}
        node = self._board.view("nodes").members.get(launch.node)
        member = Member(
            id=id_,
            node=launch.node,
            name=worker_name(),
            address=address,
            port=self._responder.port,
            min_nodes=launch.min_nodes,
            max_nodes=launch.max_nodes,
            node_rank=node.node_rank if node else 0,
            identity=worker.identity.model_copy(update={"adjustable": worker.identity.adjustable | system}),
        )
        self._session = Session(self._board, "workers", member, launch.lease_seconds)
        threading.Thread(target=self._keep_forgiving, name="rdzv-forgive", daemon=True).start()

    def next_group(self) -> Group | None:
        started = time.monotonic()

        def on_wait(_: decisions.Wait) -> None:
            if time.monotonic() - started > LONG_WAIT_SECONDS:
                self._worker.on_long_wait()

        while generation := self._session.next_generation(self._last_call_over, self._has_no_more_to_do, on_wait):
            blamed = self._session.member.blames.keys()
            try:
                return self._connect(generation)
            except GenerationBroken as error:
                self.abandon()
                if error.__cause__ or self._session.member.blames.keys() - blamed:
                    say(f"Regrouping again: {error}.")
        return None

    def abandon(self) -> None:
        if self._session.generation:
            self._abandoned = self._session.generation.id

    def must_meet(self) -> bool:
        view = self._session.view
        last = view.generation
        return bool(last and last.state == "open" and view.members.keys() & last.members)

    def wants_regroup(self) -> bool:
        generation = self._session.generation
        assert generation is not None
        return self.was_dropped() or decisions.has_newcomer(self._session.view, generation)

    def was_dropped(self) -> bool:
        generation = self._session.generation
        return self.has_ended() or bool(generation and decisions.is_replaced(self._session.view, generation))

    def has_ended(self) -> bool:
        last = self._session.view.generation
        return bool(last and last.outcome == self._worker.outcome and last.id != self._outdated_end)

    def finish(self) -> None:
        if not self.has_ended():
            self._session.finish(self._worker.outcome)

    def close(self) -> None:
        self._closed.set()
        self._session.close()
        self._responder.close()

    def _has_no_more_to_do(self) -> bool:
        return self._worker.is_leaving() or self.has_ended()

    def _last_call_over(self) -> bool:
        view, steady = self._session.view, self._session.steady_seconds
        expected = sum(node.workers for node in self._board.view("nodes").members.values())
        # When etcd has just come back, a generation's members may be alive and about to say so.
        may_return = view.generation is not None and view.generation.state == "open"
        everyone = 0 < expected <= len(view.members) and (not may_return or steady > self._launch.lease_seconds)
        return everyone or steady > LAST_CALL_SECONDS

    def _connect(self, generation: Generation) -> Group:
        me, view = self._session.member, self._session.view
        if decisions.lapsed(view, generation):
            raise GenerationBroken("a member left")
        members = [view.members[id_] for id_ in generation.members]
        self._peers = {member.id: member for member in members if member.id != me.id}
        group: Group = Alone()
        if self._peers:
            forming = True
            check_step = partial(self._check, generation, Waiting(quiet_seconds=30))

            def check(seconds: float) -> None:
                if forming:
                    self._session.check_forming(generation)
                check_step(seconds)

            # Gloo's own connecting has a timeout, so first wait until everyone is ready for it.
            started = time.monotonic()
            space = Space(self._session, generation, lambda: check(time.monotonic() - started))
            space.exchange("ready")
            address = addresses.address_among(me.address, [member.address for member in members])
            nodes = [member.node for member in members]
            group = GlooGroup(SpaceStore(space), generation.members.index(me.id), nodes, address, check)
            forming = False
        names = ", ".join(member.name for member in members)
        say(f"Training with {count(len(members), 'worker')} on {count(group.node_count, 'node')}: {names}")
        return group

    def _check(self, generation: Generation, waiting: Waiting, seconds: float) -> None:
        """Called while this worker waits for its peers. Raises if the wait cannot end well."""
        if self.was_dropped():
            raise GenerationBroken("the others have regrouped")
        if self._worker.is_leaving() and seconds > LEAVER_PATIENCE_SECONDS:
            raise GenerationBroken("this worker is leaving")
        if seconds < PROBE_AFTER_SECONDS:
            return
        if seconds > 1:
            waiting.because("Waiting for the other workers, which are alive but slow.")
        since = time.monotonic() - seconds
        lapsed = decisions.lapsed(self._session.view, generation)
        for peer in self._peers.values():
            finding = self._probe(peer, since)
            if finding is None:
                continue
            if finding.state in ("gone", "hung", "unreachable"):
                self._session.blame({**self._session.member.blames, peer.id: finding.state})
                raise GenerationBroken(f"{peer.name} {_FAULTS[finding.state]}")
            if finding.state == "silent" and peer.id in lapsed:
                raise GenerationBroken(f"{peer.name} has gone silent")
            if finding.abandoned == generation.id:
                raise GenerationBroken(f"{peer.name} lost a peer")

    def _probe(self, peer: Member, since: float) -> Finding | None:
        on_coordinator = addresses.is_loopback(peer.address) and not addresses.is_loopback(self._session.member.address)
        host = self._board.etcd.endpoint.host if on_coordinator else peer.address
        return self._prober.ask(peer.id, addresses.Endpoint(host, peer.port), since)

    def _keep_forgiving(self) -> None:
        """Take a blame back once the peer has left, or is well again and can return."""
        while not self._closed.wait(0.25):
            members = self._session.view.members
            for id_ in self._session.member.blames:
                finding = self._probe(members[id_], time.monotonic() - 5) if id_ in members else None
                if id_ not in members or (finding and finding.state == "well"):
                    self._session.blame(
                        {key: fault for key, fault in self._session.member.blames.items() if key != id_}
                    )
