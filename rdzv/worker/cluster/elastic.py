"""Under our torchrun handler: the workers form generations among themselves, in etcd, without restarting."""

import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from rdzv.base import addresses, journal
from rdzv.base.console import Waiting, count, local_rank, say, worker_name
from rdzv.base.errors import GenerationBroken
from rdzv.base.identity import digest
from rdzv.base.prints import copy_prints
from rdzv.base.timeouts import timeouts
from rdzv.client.access import patiently
from rdzv.client.etcd import Etcd
from rdzv.client.hub import Hub
from rdzv.client.launch import DEFAULT_ID, Launch
from rdzv.group.base import Group
from rdzv.group.transports import Transports
from rdzv.health.monitor import Monitor
from rdzv.health.probe_server import ProbeServer
from rdzv.health.pulse import open_pulse
from rdzv.membership import decisions
from rdzv.membership.mirror import EtcdMirror
from rdzv.membership.place import locate
from rdzv.membership.records import Generation, Member, Speed
from rdzv.membership.session import Session, new_id
from rdzv.membership.status import WorkerReport, keep_reporting, reporting_departure, step_on_its_way
from rdzv.worker.cluster.base import Cluster, WorkerInfo
from rdzv.worker.cluster.connector import Connected, Connector
from rdzv.worker.cluster.scale_up import ScaleUp
from rdzv.worker.cluster.standby import Standby

LOOK_FOR_LEAVERS_SECONDS = 0.25


class ElasticCluster(Cluster):
    def __init__(self, launch: Launch, etcd: Etcd, hub: Hub | None) -> None:
        self._launch = launch
        self.hub = hub
        self.rdzv_id = None if launch.rdzv_id == DEFAULT_ID else launch.rdzv_id
        self._mirror = patiently(lambda: EtcdMirror(etcd, launch.rdzv_id))
        if not self.hub:
            say("No hub, as `rdzv serve` did not start this etcd: checkpoints and curves stay on the nodes.")
        # With a hub, its checkpoint tells whether an earlier run is complete. The user may have removed that run.
        earlier = self._mirror.view("workers").generation
        self._outdated_end = earlier.id if self.hub and earlier and earlier.state == "finished" else None
        self._present: Generation | None = None  # the one that trains; the session may be in its successor already
        self._abandoned: str | None = None
        self._scale_up: ScaleUp | None = None
        self._connected: Connected | None = None

    @staticmethod
    def connect(launch: Launch) -> "ElasticCluster":
        etcd = Etcd(launch.access)
        return ElasticCluster(launch, etcd, patiently(partial(Hub.beside, etcd)))

    def enter(self, worker: WorkerInfo) -> None:
        self._worker = worker
        launch, id_ = self._launch, new_id()
        address = addresses.own_address(self._mirror.etcd.endpoint.host)
        self._probe_server = ProbeServer(id_, address, lambda: self._abandoned)
        place = locate(address, patiently(self.hub.greet) if self.hub else None)
        one_system = {} if self.hub else {"the system (only the relay of `make etcd` can join two)": place.gloo_kind}
        adjustable = worker.identity.adjustable | one_system
        transports = Transports(worker_name(), worker.device)
        node = self._mirror.view("nodes").members.get(launch.node)
        member = Member(
            id=id_,
            node=launch.node,
            name=worker_name(),
            address=address,
            port=self._probe_server.port,
            node_port=launch.node_port,
            place=place,
            sweep=digest(worker.sweep.sweep) if worker.sweep else "",
            job=worker.sweep.number if worker.sweep else 0,
            finished=worker.finished,
            min_nodes=launch.min_nodes,
            max_nodes=launch.max_nodes,
            node_rank=node.node_rank if node else 0,
            identity=worker.identity.model_copy(update={"adjustable": adjustable}),
            # Without a hub, a spare could not get the checkpoints of a node that is lost.
            speed=Speed() if worker.workload and self.hub else None,
        )
        worker.watchdog.share(open_pulse(launch.pulses, local_rank()), id_)
        self._session = Session(self._mirror, "workers", member, launch.lease_seconds)
        if worker.workload and self.hub:
            self.standby = Standby(self._session, self.hub, worker.workload, launch.lease_seconds)
        keep_reporting(self._session, self._report)
        self._monitor = Monitor(
            self._session,
            worker.watchdog,
            launch.lease_seconds,
            run_has_ended=self.has_ended,
            is_leaving=worker.is_leaving,
        )
        self._connector = Connector(self._session, self._monitor, transports, self.hub)

    def next_group(self) -> Group | None:
        started = time.monotonic()
        if scale_up := self._scale_up:
            self._scale_up = None
            scale_up.cancel()

        def on_wait(_: decisions.Wait) -> None:
            if time.monotonic() - started > timeouts.save_while_waiting:
                self._worker.on_long_wait()

        while generation := self._session.next_generation(self._last_call_over, self._has_other_work, on_wait):
            blamed = self._session.member.blames.keys()
            self._present = generation
            try:
                return self._move_into(self._connector.connect(generation))
            except GenerationBroken as error:
                self.abandon()
                if error.__cause__ or self._session.member.blames.keys() - blamed:
                    say(f"Regrouping again: {error}.")
        return None

    def has_room(self, nodes: int) -> bool:
        return nodes < self._launch.max_nodes

    def why_all_train(self) -> str:
        if not (self.hub and (view := self._session.view).members):
            return ""
        seating = decisions.seat(view)
        if seating.nodes <= (fewest := seating.senior.min_nodes):
            return f"The minimum of --nnodes, {fewest}, keeps this run slow. With 1, slow nodes would go on standby."
        if not all(member.speed for member in seating.candidates):
            return "No node goes on standby, as one has trainer.standby=off, or its loop does not ask for its share."
        return ""

    def tend_successor(self) -> bool:
        present, view = self._present, self._session.view
        assert present is not None
        if self._scale_up is None or self._scale_up.came_to_nothing:
            is_wanted = decisions.is_growing(view, present) or decisions.has_newcomer(view, present)
            self._scale_up = ScaleUp(self._session, present, self._connector.connect) if is_wanted else None
        return bool(self._scale_up and self._scale_up.connected)

    def take_successor(self) -> Group:
        scale_up, self._scale_up = self._scale_up, None
        assert scale_up and scale_up.connected
        return self._move_into(scale_up.connected)

    def abandon(self) -> None:
        self._abandoned = self._present.id if self._present else None

    def must_meet(self) -> bool:
        view = self._session.view
        last = view.generation
        return bool(last and last.state == "open" and view.members.keys() & last.members) and not self.has_ended()

    def was_dropped(self) -> bool:
        return self.has_ended() or bool(self._present and decisions.is_replaced(self._session.view, self._present))

    def wants_new_group(self) -> bool:
        if not (connected := self._connected):
            return False
        return connected.can_leave_relay() or decisions.sheds_a_node(self._session.view, connected.generation)

    def is_ordered_to_leave(self) -> bool:
        return self._mirror.must_leave(self._launch.node)

    def reporting_departure(self, has_work_to_hand_over: bool) -> AbstractContextManager[None]:
        is_ordered = self.is_ordered_to_leave()
        if not (is_ordered or (has_work_to_hand_over and not self._session.troubled_seconds)):
            return nullcontext()
        return reporting_departure(self._mirror.etcd, self._session.member.id, self._report, is_ordered)

    def wait_for_leavers(self, step: int) -> int:
        look = partial(step_on_its_way, self._mirror.etcd, self._worker.status.run)
        waiting, highest = Waiting(), step
        while (coming := patiently(look)) > step:
            if self._worker.is_leaving():
                raise GenerationBroken("this worker is leaving")
            waiting.because(f"Waiting for step {coming}, which a node that is leaving has yet to deliver.")
            highest = max(highest, coming)
            time.sleep(LOOK_FOR_LEAVERS_SECONDS)
        return highest

    def has_ended(self) -> bool:
        last = (view := self._session.view).generation
        is_recorded = bool(last and last.outcome == self._worker.outcome and last.id != self._outdated_end)
        return is_recorded or decisions.is_overtaken(view, self._session.member)

    def finish(self) -> None:
        if not self.has_ended():
            self._session.finish(self._worker.outcome)

    def close(self) -> None:
        if self._scale_up:
            self._scale_up.called_off.set()
        self._monitor.close()
        self._connector.close()
        self._session.close()
        self._probe_server.close()

    def _report(self) -> WorkerReport:
        standby = self._session.member.standby if self.standby and self.standby.is_spare else ""
        return self._worker.status.report(self._launch.node).model_copy(update={"standby": standby})

    def _has_other_work(self) -> bool:
        has_chore = bool(self.standby and (self.standby.wants_dry_run or self.standby.wants_checkpoint))
        return self._worker.is_leaving() or self.has_ended() or has_chore

    def _last_call_over(self) -> bool:
        if self.standby and not self.standby.is_settled():
            return False
        view, steady = self._session.view, self._session.steady_seconds
        expected = sum(node.workers for node in self._mirror.view("nodes").members.values())
        # When etcd has just come back, a generation's members may be alive and about to say so.
        may_return = view.generation is not None and view.generation.state == "open"
        everyone = 0 < expected <= len(view.members) and (not may_return or steady > self._launch.lease_seconds)
        return everyone or steady > timeouts.last_call

    def _move_into(self, connected: Connected) -> Group:
        self._present, self._connected = connected.generation, connected
        try:
            group = connected.fastest()
        except GenerationBroken:
            connected.group.close()
            raise
        journal.note("joined", self._worker.status.run, self._worker.status.steps)
        copy_prints()
        names = ", ".join(member.name for member in connected.members)
        say(f"Training with {count(group.size, 'worker')} on {count(group.node_count, 'node')}: {names}")
        return group
