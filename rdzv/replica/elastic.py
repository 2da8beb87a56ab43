"""Under our torchrun handler: the workers form generations among themselves, in etcd, without restarting."""

import threading
import time
from functools import partial

from rdzv import addresses
from rdzv.console import Waiting, count, say, worker_name
from rdzv.errors import GenerationBroken
from rdzv.etcd import Etcd
from rdzv.group.base import Alone, Group
from rdzv.group.gloo import CannotConnect, GlooGroup
from rdzv.group.transports import ONE_SYSTEM, SYSTEM, Offer, Transports
from rdzv.hub.client import Hub, patiently
from rdzv.launch import DEFAULT_ID, Launch
from rdzv.membership import decisions
from rdzv.membership.records import Generation, Member
from rdzv.membership.session import Session, connect, new_id
from rdzv.membership.space import Space
from rdzv.replica.cluster import Cluster, Worker
from rdzv.replica.growth import Connected, Growth
from rdzv.replica.peers import Peers
from rdzv.replica.probes import Prober, Responder
from rdzv.store import SpaceStore

LAST_CALL_SECONDS = 5  # how long the first worker waits for those that are still starting
LONG_WAIT_SECONDS = 1
LEAVER_PATIENCE_SECONDS = 10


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
        self._present: Generation | None = None  # the one that trains; the session may be in its successor already
        self._abandoned: str | None = None
        self._growth: Growth | None = None

    def enter(self, worker: Worker) -> None:
        self._worker = worker
        launch, id_ = self._launch, new_id()
        address = addresses.own_address(self._board.etcd.endpoint.host)
        self._responder = Responder(id_, address, lambda: (worker.watchdog.activity(), self._abandoned))
        self._transports = Transports(worker_name(), worker.device)
        adjustable = worker.identity.adjustable | {f"the system ({ONE_SYSTEM})": SYSTEM}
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
            identity=worker.identity.model_copy(update={"adjustable": adjustable}),
        )
        self._session = Session(self._board, "workers", member, launch.lease_seconds)
        self._peers = Peers(self._session, Prober(worker.watchdog.is_hung))

    def next_group(self) -> Group | None:
        started = time.monotonic()
        if growth := self._growth:
            self._growth = None
            growth.cancel()

        def on_wait(_: decisions.Wait) -> None:
            if time.monotonic() - started > LONG_WAIT_SECONDS:
                self._worker.on_long_wait()

        while generation := self._session.next_generation(self._last_call_over, self._has_no_more_to_do, on_wait):
            blamed = self._session.member.blames.keys()
            self._present = generation
            try:
                return self._move_into(self._connect(generation))
            except GenerationBroken as error:
                self.abandon()
                if error.__cause__ or self._session.member.blames.keys() - blamed:
                    say(f"Regrouping again: {error}.")
        return None

    def tend_successor(self) -> bool:
        present, view = self._present, self._session.view
        assert present is not None
        if self._growth is None or self._growth.came_to_nothing:
            is_wanted = decisions.is_growing(view, present) or decisions.has_newcomer(view, present)
            self._growth = Growth(self._session, present, self._connect) if is_wanted else None
        return bool(self._growth and self._growth.connected)

    def take_successor(self) -> Group:
        growth, self._growth = self._growth, None
        assert growth and growth.connected
        return self._move_into(growth.connected)

    def abandon(self) -> None:
        self._abandoned = self._present.id if self._present else None

    def must_meet(self) -> bool:
        view = self._session.view
        last = view.generation
        return bool(last and last.state == "open" and view.members.keys() & last.members)

    def was_dropped(self) -> bool:
        return self.has_ended() or bool(self._present and decisions.is_replaced(self._session.view, self._present))

    def has_ended(self) -> bool:
        last = self._session.view.generation
        return bool(last and last.outcome == self._worker.outcome and last.id != self._outdated_end)

    def finish(self) -> None:
        if not self.has_ended():
            self._session.finish(self._worker.outcome)

    def close(self) -> None:
        if self._growth:
            self._growth.called_off.set()
        self._peers.close()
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

    def _connect(self, generation: Generation, called_off: threading.Event | None = None) -> Connected:
        me, view = self._session.member, self._session.view
        if decisions.lapsed(view, generation):
            raise GenerationBroken("a member left")
        members = [view.members[id_] for id_ in generation.members]
        if len(members) == 1:
            return Connected(generation, members, Alone(), Alone)
        check = partial(self._check, generation, members, Waiting(quiet_seconds=30))

        def check_forming(seconds: float) -> None:
            self._session.check_forming(generation)
            if called_off and called_off.is_set():
                raise GenerationBroken("it was called off")
            check(seconds)

        # Gloo's own connecting has a timeout, so first wait until everyone is ready for it.
        started = time.monotonic()
        space = Space(self._session, generation, lambda: check_forming(time.monotonic() - started))
        offers = [Offer.model_validate_json(each) for each in space.exchange(self._transports.offer.model_dump_json())]
        address = addresses.address_among(me.address, [member.address for member in members])
        store, nodes = SpaceStore(space), [member.node for member in members]
        try:
            gloo = GlooGroup(store, generation.members.index(me.id), nodes, address, check_forming)
        except CannotConnect:
            self._peers.blame_across_the_door(generation)
            raise
        gloo.check = check
        return Connected(generation, members, gloo, partial(self._transports.fastest, gloo, offers, store, check))

    def _move_into(self, connected: Connected) -> Group:
        self._present = connected.generation
        try:
            group = connected.fastest()
        except GenerationBroken:
            connected.gloo.close()
            raise
        names = ", ".join(member.name for member in connected.members)
        say(f"Training with {count(group.size, 'worker')} on {count(group.node_count, 'node')}: {names}")
        return group

    def _check(self, generation: Generation, members: list[Member], waiting: Waiting, seconds: float) -> None:
        """Called while this worker waits for its peers. Raises if the wait cannot end well."""
        if self.has_ended() or decisions.is_replaced(self._session.view, generation):
            raise GenerationBroken("the others have regrouped")
        if self._worker.is_leaving() and seconds > LEAVER_PATIENCE_SECONDS:
            raise GenerationBroken("this worker is leaving")
        if seconds > 1:
            waiting.because("Waiting for the other workers, which are alive but slow.")
        self._peers.check(generation, members, seconds)
