"""Under our torchrun handler: the workers form generations among themselves, in etcd, without restarting."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from rdzv import addresses
from rdzv.console import Waiting, count, say, worker_name
from rdzv.errors import GenerationBroken
from rdzv.etcd import Etcd
from rdzv.group.base import Alone, Group
from rdzv.group.gloo import GlooGroup
from rdzv.group.transports import SYSTEM, Offer, Transports
from rdzv.group.waiting import in_background
from rdzv.hub.client import Hub, patiently
from rdzv.launch import DEFAULT_ID, Launch
from rdzv.membership import decisions
from rdzv.membership.records import Generation, Member
from rdzv.membership.session import Session, connect, new_id
from rdzv.membership.space import Space
from rdzv.replica.cluster import Cluster, Worker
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
        self._growth: Future[_Connected | None] | None = None
        self._growth_is_called_off = threading.Event()

    def enter(self, worker: Worker) -> None:
        self._worker = worker
        launch, id_ = self._launch, new_id()
        address = addresses.own_address(self._board.etcd.endpoint.host)
        self._responder = Responder(id_, address, lambda: (worker.watchdog.activity(), self._abandoned))
        self._transports = Transports(worker_name(), worker.device)
        adjustable = worker.identity.adjustable | {"system": SYSTEM}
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
        self._call_off_growth()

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

    def has_successor(self) -> bool:
        present, view = self._present, self._session.view
        assert present is not None
        if self._growth and not self._growth.done():
            return False
        if self._growth and self._growth.result():
            return True
        is_wanted = decisions.is_growing(view, present) or decisions.has_newcomer(view, present)
        self._growth = in_background(partial(self._grow, present), "rdzv-grow") if is_wanted else None
        return False

    def take_successor(self) -> Group:
        assert self._growth is not None
        connected, self._growth = self._growth.result(), None
        assert connected is not None
        return self._move_into(connected)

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
        self._growth_is_called_off.set()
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

    def _connect(self, generation: Generation, is_called_off: Callable[[], bool] = bool) -> "_Connected":
        me, view = self._session.member, self._session.view
        if decisions.lapsed(view, generation):
            raise GenerationBroken("a member left")
        members = [view.members[id_] for id_ in generation.members]
        if len(members) == 1:
            return _Connected(generation, members, Alone)
        check = partial(self._check, generation, members, Waiting(quiet_seconds=30))
        forming = True

        def check_gloo(seconds: float) -> None:
            if forming:
                self._session.check_forming(generation)
                if is_called_off():
                    raise GenerationBroken("it was called off")
            check(seconds)

        # Gloo's own connecting has a timeout, so first wait until everyone is ready for it.
        started = time.monotonic()
        space = Space(self._session, generation, lambda: check_gloo(time.monotonic() - started))
        offers = [Offer.model_validate_json(each) for each in space.exchange(self._transports.offer.model_dump_json())]
        address = addresses.address_among(me.address, [member.address for member in members])
        store, nodes = SpaceStore(space), [member.node for member in members]
        gloo = GlooGroup(store, generation.members.index(me.id), nodes, address, check_gloo)
        forming = False
        return _Connected(generation, members, partial(self._transports.fastest, gloo, offers, store, check), gloo)

    def _move_into(self, connected: "_Connected") -> Group:
        self._present = connected.generation
        try:
            group = connected.finish()
        except GenerationBroken:
            connected.close()
            raise
        names = ", ".join(member.name for member in connected.members)
        say(f"Training with {count(group.size, 'worker')} on {count(group.node_count, 'node')}: {names}")
        return group

    def _grow(self, present: Generation) -> "_Connected | None":
        """Runs behind the training. A failure goes to etcd, where every worker reads that it must regroup."""
        give_up = self._growth_is_called_off.is_set
        if not (generation := self._session.grow(present, give_up)):
            return None
        try:
            return self._connect(generation, give_up)
        except GenerationBroken as error:
            if not (give_up() or decisions.is_replaced(self._session.view, generation)):
                say(f"Could not let a newcomer in: {error}.")
            self._session.call_off_growth(present, give_up)
            return None

    def _call_off_growth(self) -> None:
        growth, self._growth = self._growth, None
        if growth:
            self._growth_is_called_off.set()
            if connected := growth.result():
                connected.close()
            self._growth_is_called_off.clear()

    def _check(self, generation: Generation, members: list[Member], waiting: Waiting, seconds: float) -> None:
        """Called while this worker waits for its peers. Raises if the wait cannot end well."""
        if self.has_ended() or decisions.is_replaced(self._session.view, generation):
            raise GenerationBroken("the others have regrouped")
        if self._worker.is_leaving() and seconds > LEAVER_PATIENCE_SECONDS:
            raise GenerationBroken("this worker is leaving")
        if seconds > 1:
            waiting.because("Waiting for the other workers, which are alive but slow.")
        self._peers.check(generation, members, seconds)


@dataclass(frozen=True)
class _Connected:
    """A generation whose workers have met over Gloo."""

    generation: Generation
    members: list[Member]
    finish: Callable[[], Group]  # not behind the training: two NCCL groups at work on one card can deadlock
    gloo: Group | None = None

    def close(self) -> None:
        if self.gloo:
            self.gloo.close()
