"""One node with one worker, on a thread, and the faults that a test can give it."""

import re
import threading
import time
from dataclasses import replace
from typing import NamedTuple

import rdzv
from rdzv.base.console import Console, current_console
from rdzv.base.threads import start_thread
from rdzv.client.access import Access
from rdzv.client.launch import Launch
from rdzv.membership.mirror import order_to_leave
from rdzv.membership.session import new_id
from rdzv.worker.cluster.elastic import ElasticCluster
from tests.harness.processes import until
from tests.in_process import workload
from tests.in_process.etcd import MemoryEtcd
from tests.in_process.links import this_node
from tests.workload.run import saved_step

PATIENCE_SECONDS = 120


class Commit(NamedTuple):
    step: int
    workers: int


class Killed(BaseException):
    pass


class Node:
    def __init__(self, run, name):
        self.run, self.name, self.folder = run, name, run.folder / name
        self.run_folder = self.folder / "outputs/runs/it"
        self.commits, self.output = [], ""
        self.is_cut_off = False  # from its peers
        self.pace_seconds = 0.02  # leaves the GIL to the threads that find faults
        self.released = threading.Event()
        self.ending = None  # "finished", "killed", "ended by its watchdog", or the exception
        self._traps = {}
        self._thread = self._cluster = None

    def start(self):
        """Again, if it has ended: then it is a new process on the same disk."""
        self.id, self.ending, self.is_cut_off = new_id(), None, False
        self.etcd = MemoryEtcd(self.run.etcd)
        self.hub_route = self.run.hub.new_route() if self.run.hub else None
        self._thread = start_thread(self._live, f"node-{self.name}")
        return self

    @property
    def probe_port(self):
        server = getattr(self._cluster, "_probe_server", None)
        return server and server.port

    @property
    def saved_step(self):
        return saved_step(self)

    def at(self, place, action):
        """Call `action` on the worker's thread, once, when it comes to the place. The event tells when it has."""
        self._traps[place] = action, (reached := threading.Event())
        return reached

    def reach(self, place):
        if trap := self._traps.pop(place, None):
            action, reached = trap
            reached.set()
            action()

    def hang(self):
        self.released.wait()
        self.released.clear()

    def die(self):
        """For a trap. Nothing is saved or said, and its lease stays until the test expires it."""
        self.pull_cable()
        raise Killed

    def kill(self, place="its own code"):
        self.at(place, self.die)
        self.wait("killed")
        self.etcd.expire_leases()

    def order_to_leave(self):
        order_to_leave(MemoryEtcd(self.run.etcd), "it", self.id)

    def lose_coordinator(self):
        self.etcd.disconnect()
        if self.hub_route:
            self.hub_route.disconnect()

    def regain_coordinator(self):
        self.etcd.reconnect()
        if self.hub_route:
            self.hub_route.reconnect()

    def pull_cable(self):
        self.is_cut_off = True
        self.lose_coordinator()

    def plug_cable(self):
        self.is_cut_off = False
        self.regain_coordinator()

    def until(self, condition, what):
        def holds():
            ending, result = self.ending, condition()
            assert result or ending is None, f"{self.name} ended ({ending!r}):\n{self.run.logs}"
            return result

        return until(holds, lambda: f"{self.name}: {what}\n{self.run.logs}", PATIENCE_SECONDS)

    def expect(self, pattern, times=1):
        self.until(lambda: self.count(pattern) >= times, repr(pattern))

    def count(self, pattern):
        return len(re.findall(pattern, self.output))

    def trains(self, workers=None, steps=2):
        """Wait until it has committed so many more steps, in a group of so many workers. Gives the last."""
        before = len(self.commits)

        def has_trained():
            recent = self.commits[before:][-steps:]
            return len(recent) == steps and all(workers in (None, each.workers) for each in recent) and recent[-1].step

        return self.until(has_trained, f"training with {workers} workers")

    def wait(self, ending="finished"):
        self.until(lambda: self.ending, "its end")
        if isinstance(self.ending, Exception):
            raise self.ending
        assert self.ending == ending, self.run.logs

    def close(self):
        """Whatever a failed test has left it doing."""
        if self._thread:
            self.plug_cable()
            self.order_to_leave()
            self.released.set()
            self._thread.join(PATIENCE_SECONDS)

    def _write(self, text):
        self.output += text

    def _live(self):
        this_node.set(self)
        current_console.set(Console(name=self.name, write=self._write))
        fewest, most = self.run.nnodes
        access = Access(endpoints=(self.etcd.endpoint,))
        launch = Launch(access=access, rdzv_id="it", node=self.id, min_nodes=fewest, max_nodes=most, lease_seconds=1)
        try:
            self._cluster = ElasticCluster(launch, self.etcd, self.hub_route and self.hub_route.client)
            self._work()
        except Killed:
            self.ending = "killed"
        except SystemExit:
            self.ending = "left"
        except Exception as error:
            self.ending = error
        else:
            self.ending = "finished"

    def _work(self):
        self.model, optimizer = workload.build()
        self.settings = replace(self.run.settings, directory=self.folder / "outputs")
        with Mortal({"model": self.model, "optimizer": optimizer}, self.settings, cluster=self._cluster) as replica:
            self._train(replica, optimizer)

    def _train(self, replica, optimizer):
        for step in replica.steps():
            self.run.note_step(step.number)
            place = f"{'evaluation' if step.is_evaluation else 'step'} {step.number}"
            self.reach(f"before {place}")
            if not step.is_evaluation:  # a first evaluation may take minutes
                self.reach("its own code")
            time.sleep(self.pace_seconds)
            pieces = list(step.share(workload.PIECES))
            for piece in pieces:
                if step.is_evaluation:
                    step.measure({"loss": workload.loss_of(self.model, 0, piece)})
                else:
                    step.backward(workload.loss_of(self.model, step.number, piece), last=piece == pieces[-1])
            self.reach("the reduction")
            if step.commit():
                if not step.is_evaluation:
                    optimizer.step()
                    self.commits.append(Commit(step.number, replica.nodes))
                self.reach(f"after {place}")


class Mortal(rdzv.Replica):
    def __exit__(self, kind, error, trace):
        """A killed worker only lets go of its threads and sockets."""
        return self._opened.close() if kind is Killed else super().__exit__(kind, error, trace)
