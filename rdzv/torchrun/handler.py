"""The rendezvous handler.

For an ordinary script it keeps torchrun's promise: agree on ranks, and restart the workers when a node comes or
goes. Workers that open a `Replica` regroup by themselves, and then it only starts them.
"""

import atexit
import json
import os
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from torch.distributed import Store
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)

from rdzv.base import addresses
from rdzv.base.console import Waiting, count, present_wait, say
from rdzv.base.errors import GenerationBroken, RdzvError, Unreachable
from rdzv.base.paths import RunFolder, fit_for_a_run
from rdzv.base.start_state import is_state_awaited, report_state
from rdzv.client.access import Access, patiently
from rdzv.client.etcd import Etcd
from rdzv.client.hub import Hub
from rdzv.client.launch import DEFAULT_ID, Launch
from rdzv.client.pairing.discovery import discover, note_as_used
from rdzv.group.torch_store import TorchStore
from rdzv.health.presence import Presence
from rdzv.health.stand_in import StandIn
from rdzv.integrations import kept
from rdzv.membership import decisions
from rdzv.membership.generation_store import GenerationStore
from rdzv.membership.mirror import EtcdMirror
from rdzv.membership.records import Generation
from rdzv.membership.session import Session, new_id
from rdzv.membership.status import NodeReport, keep_reporting
from rdzv.torch_private import Agent
from rdzv.torchrun.binding import Binding
from rdzv.torchrun.courier import Courier
from rdzv.torchrun.elastic_script import prepare_if_elastic
from rdzv.torchrun.lost_peers import follows_other_fault
from rdzv.torchrun.machine_status import read_machine
from rdzv.torchrun.node_log import NodeLog
from rdzv.torchrun.node_state import node_state
from rdzv.torchrun.obstacles import warn_of_obstacles
from rdzv.torchrun.options import Options
from rdzv.torchrun.script import Script
from rdzv.torchrun.supervision import Supervisor, tidy_torchrun

# Losing a node restarts an ordinary script everywhere, so a node's lease is longer than a worker's.
NODE_LEASE_FACTOR = 2


class Handler(RendezvousHandler):
    def __init__(self, parameters: RendezvousParameters) -> None:
        tidy_torchrun()
        self._backend = parameters.backend
        self._options = Options.of(parameters)
        self._launch = Launch(
            access=Access.of(parameters.endpoint, self._options.model_dump()),
            rdzv_id=parameters.run_id,
            node=new_id(),
            min_nodes=parameters.min_nodes,
            max_nodes=parameters.max_nodes,
            lease_seconds=self._options.lease_seconds,
        )
        if parameters.local_addr:
            os.environ["RDZV_ADDRESS"] = parameters.local_addr
        os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # else some eager `bmm` calls need a C compiler
        os.environ.setdefault("PYTHONHASHSEED", "0")  # so that a set of strings has one order in all workers
        self._lease_seconds = NODE_LEASE_FACTOR * self._options.lease_seconds
        self._binding = Binding()
        self._agent: Agent | None = None
        self._session: Session | None = None
        self._presence: Presence | None = None
        self._log: NodeLog | None = None
        self._hub: Hub | None = None
        self._courier: Courier | None = None
        self._supervisor: Supervisor | None = None
        self._script = Script()
        self._has_replicas = False
        self._was_spare = False
        self._address_at_start = ""  # this node's address when its workers started
        self._deadline = 0.0
        self._waiting = Waiting()

    def get_backend(self) -> str:
        return self._backend

    def get_run_id(self) -> str:
        return self._launch.rdzv_id

    def next_rendezvous(self) -> RendezvousInfo:
        self._deadline = time.monotonic() + self._options.timeout
        self._was_spare = False
        session = self._session = self._session or self._enter()
        while generation := session.next_generation(self._last_call_over, self._needs_no_generation, self._on_wait):
            with suppress(GenerationBroken):
                return self._meet(session, generation)
        if session.mirror.must_leave(self._launch.node):
            say("Stopped from the coordinator.")
            raise SystemExit(0)
        if not self._has_replicas:
            say("The job has finished, and did not need this node.")
            raise SystemExit(0)
        address = session.member.address
        return self._result(Store(), 0, [session.member.workers], address, address, addresses.free_port(address))

    def num_nodes_waiting(self) -> int:
        """Anything above zero makes the agent restart its workers, without spending a restart."""
        self._report_start()
        session = self._session
        if session is None or session.generation is None or self._notice_replicas():
            return 0
        if session.mirror.must_leave(self._launch.node):
            return 1
        view, generation = session.view, session.generation
        if view.generation and view.generation.id == generation.id and view.generation.state == "finished":
            return 0
        if decisions.is_replaced(view, generation):
            reason = "The nodes are regrouping"
        elif decisions.lapsed(view, generation) and session.steady_seconds > self._lease_seconds:
            reason = "A node was lost"
        elif session.member.address != self._address_at_start:
            reason = "This node has a new address"
        elif decisions.has_newcomer(view, generation):
            reason = "A node is joining"
        else:
            self._deadline = time.monotonic() + self._options.timeout
            return 0
        if shortage := decisions.shortage(view):
            # A restart would have to wait too. Left alone, the workers may still show an error of their own.
            self._on_wait(shortage)
            self._waiting.because(shortage.reason)
            return 0
        if self._supervisor and (
            decisions.lapsed(view, generation) or session.member.address != self._address_at_start
        ):
            self._supervisor.kill_workers_soon()
        say(f"{reason}. Restarting this node's workers.")
        return 1

    def is_closed(self) -> bool:
        generation = self._session.view.generation if self._session else None
        return generation is not None and generation.state == "finished"

    def set_closed(self) -> None:
        if self._session:
            self._session.finish()

    def shutdown(self) -> bool:
        """Only this node leaves. The agent also calls this after a failure, which must not end the others' run."""
        if courier := self._courier:
            self._courier = None
            courier.close()
        if log := self._log:  # early, so that nothing arrives for a run that looks stopped, and may be removed
            self._log = None
            error = sys.exception()  # which the agent is unwinding from
            log.close(error if isinstance(error, RdzvError) else None)
        if self._session and not self._session.closed.is_set():
            self._session.mirror.confirm_leaving(self._launch.node)
            self._session.close()
        if self._presence:
            self._presence.close()
        return True

    def _connect(self) -> tuple[EtcdMirror, Presence]:
        access = discover(self._launch.access, may_ask=True)
        etcd = Etcd(access)
        hub = Hub.beside(etcd)
        with ExitStack() as unless_connected:  # else each try would leave a port open, and threads
            presence = Presence(etcd, self._launch.node, hub, hub.greet() if hub else None)
            unless_connected.callback(presence.close)
            mirror = EtcdMirror(etcd, self._launch.rdzv_id)
            unless_connected.callback(mirror.close)
            presence.join_surveys()
            unless_connected.pop_all()
        note_as_used(access)
        self._hub = hub
        self._log = NodeLog(hub, self._launch.rdzv_id, partial(_live_run, mirror)) if hub else None
        if access.protocol == "http":
            say(f"Note: the etcd at {etcd.endpoint} is open, so anyone on this network can read and change the run.")
        os.environ.pop("RDZV_TOKEN", None)  # the workers have no need of it, and might log their environment
        self._launch = self._launch.model_copy(update={"access": access})
        self._launch.export()
        return mirror, presence

    def _enter(self) -> Session:
        agent = self._agent = Agent.calling()
        if agent:
            self._script = Script.of(agent.spec.args)
            self._has_replicas = prepare_if_elastic(self._script, agent.spec.args, agent.spec.local_world_size)
        mirror, presence = patiently(self._connect, lambda error: self._on_wait(decisions.Wait(str(error))))
        launch = self._launch
        self._presence = presence
        if self._hub:
            run = fit_for_a_run(self._script.name if launch.rdzv_id == DEFAULT_ID else launch.rdzv_id)
            self._courier = Courier(self._hub, RunFolder(Path(kept.DIRECTORY).absolute(), run))
        member = presence.member.model_copy(
            update={
                "min_nodes": launch.min_nodes,
                "max_nodes": launch.max_nodes,
                "workers": agent.spec.local_world_size if agent else 1,
                "node_rank": agent.node_rank if agent else 0,
                "script": self._script.name,
            }
        )
        first = next(iter(mirror.view("nodes").members.values()), None)
        if first and (first.min_nodes, first.max_nodes) != (member.min_nodes, member.max_nodes):
            say(f"{first.name} came first, so its --nnodes={first.min_nodes}:{first.max_nodes} holds.")
        if agent:
            self._supervisor = Supervisor(agent, self._fail, self._succeed, self._follows_other_fault)
        atexit.register(self.shutdown)  # after a signal, torchrun does not call it
        session = Session(mirror, "nodes", member, self._lease_seconds)
        stand_in = StandIn(session, member.workers, launch.lease_seconds)
        presence.probe_server.note = stand_in.running
        launch.model_copy(update={"node_port": member.port, "pulses": stand_in.pulses.name}).export()
        keep_reporting(
            session,
            lambda: NodeReport(
                node=launch.node, rdzv_id=launch.rdzv_id, machine=read_machine(session.member), waiting=present_wait()
            ),
        )
        return session

    def _meet(self, session: Session, generation: Generation) -> RendezvousInfo:
        waiting = Waiting(quiet_seconds=10)

        def check() -> None:
            session.check_forming(generation)
            waiting.because("Waiting for the nodes to stop their workers, and to deliver their checkpoints.")
            if self._notice_replicas():
                raise GenerationBroken("the workers have taken over")

        peers = [member.address for member in session.view.members.values()]
        self._address_at_start = session.member.address
        address = addresses.address_among(self._address_at_start, peers)
        newest = self._courier.newest(check) if self._courier else 0
        port = addresses.free_port(address)
        offer = {"address": address, "port": port, "workers": session.member.workers, "kept": newest}
        store = GenerationStore(session, generation, check)
        offers = [json.loads(value) for value in store.exchange(json.dumps(offer))]
        rank = generation.members.index(session.member.id)
        workers = [offer["workers"] for offer in offers]
        if self._courier:
            self._courier.tell_workers(max(offer.get("kept", 0) for offer in offers), self._script.content)
        say(f"Starting as node {rank} of {count(len(offers), 'node')}, at {address}.")
        warn_of_obstacles(session, generation, is_elastic=self._notice_replicas)
        return self._result(TorchStore(store), rank, workers, address, offers[0]["address"], offers[0]["port"])

    def _result(
        self, store: Store, rank: int, workers: list[int], address: str, master: str, port: int
    ) -> RendezvousInfo:
        if self._agent:
            self._agent.number_workers(first_rank=sum(workers[:rank]), world_size=sum(workers))
        self._binding.export(address)
        return RendezvousInfo(store, rank, len(workers), RendezvousStoreInfo(master, port))

    def _last_call_over(self) -> bool:
        assert self._session is not None
        everyone = len(self._session.view.members) >= self._launch.max_nodes
        return everyone or self._session.steady_seconds >= self._options.last_call_timeout

    def _needs_no_generation(self) -> bool:
        """Replicas need no generation of nodes, and a spare has no use after the end."""
        assert self._session is not None
        must_leave = self._session.mirror.must_leave(self._launch.node)
        return must_leave or self._notice_replicas() or (self._was_spare and self.is_closed())

    def _notice_replicas(self) -> bool:
        assert self._session is not None
        if not self._has_replicas:
            view, workers = self._session.view, self._session.mirror.view("workers").members.values()
            scripts = {view.members[worker.node].script for worker in workers if worker.node in view.members}
            # After a run's end, a late node's workers must start too, if only to find that it is over.
            is_known = bool(
                self._script.content and view.generation and view.generation.outcome == self._script.content
            )
            self._has_replicas = is_known or self._script.name in scripts
        return self._has_replicas

    def _report_start(self) -> None:
        if self._session and is_state_awaited():
            workers = self._session.mirror.view("workers")
            if state := node_state(self._launch.node, self._session.view, workers):
                report_state(state)

    def _on_wait(self, wait: decisions.Wait) -> None:
        self._report_start()
        if wait.is_spare:
            self._was_spare = self._was_spare or not self.is_closed()
            self._deadline = time.monotonic() + self._options.timeout
        elif time.monotonic() > self._deadline:
            raise RdzvError(f"Gave up after {self._options.timeout:g} s (--rdzv_conf timeout=SECONDS). {wait.reason}")

    def _follows_other_fault(self, how: str) -> bool:
        if self._session is None or self._notice_replicas():
            return False
        cause = (self._log.last_words() or how) if self._log else None
        return follows_other_fault(self._session, cause, self._lease_seconds)

    def _fail(self, how: str, is_final: bool) -> None:
        if self._log:
            self._log.workers_failed(how, is_final)
        self._withdraw_workers()

    def _withdraw_workers(self) -> None:
        """Tell the peers at once that our workers are dead. On Windows, Gloo does not."""
        assert self._session is not None
        self._notice_replicas()
        mirror = self._session.mirror
        view = mirror.view("workers")
        ours = [member.id for member in view.members.values() if member.node == self._launch.node]
        with suppress(Unreachable):
            for id_ in ours:
                mirror.remove("workers", id_)
            if view.generation and set(ours) & set(view.generation.members):
                mirror.mark_broken("workers", view)

    def _succeed(self) -> None:
        """No node waits for another at exit. The record tells the others that this node was not lost."""
        assert self._session is not None
        must_leave = partial(self._session.mirror.must_leave, self._launch.node)
        if must_leave():
            say("Stopped from the coordinator.")
        elif self._notice_replicas():
            self._session.finish(outcome=self._script.content)
        elif self._session.is_in_shown_generation:
            self._session.finish()
        if self._courier:
            self._courier.deliver(give_up=must_leave)


def _live_run(mirror: EtcdMirror) -> str | None:
    workers = mirror.view("workers")
    if workers.members and workers.generation and workers.generation.state == "open":
        return decisions.by_seniority(workers)[0].identity.adjustable["run"]
    return None
