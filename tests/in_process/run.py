"""A run that goes on until the test ends it, so that no fault races its last step."""

import threading
from types import SimpleNamespace

import rdzv
from rdzv.base.timeouts import timeouts
from rdzv.health import watchdog
from tests.in_process import links, workload
from tests.in_process.etcd import MemoryEtcdServer
from tests.in_process.hub import ThreadHub
from tests.in_process.node import Node
from tests.workload.checker import check_curve, check_weights
from tests.workload.run import saved_step

# None of these can cause a wrong verdict on a busy machine: they only make rdzv act sooner on a real fault.
SHORT_TIMEOUTS = {
    "last_call": 0.2,
    "save_while_waiting": 0.1,
    "probe_interval": 0.05,
    "probes": (0.05,) * 5,
    "relay_silence": 0.2,
    "hub_check_interval": 0.05,
    "retry": 0.05,
    "metrics_interval": 0.1,
    "metrics_flush": 0.1,
}
STEPS_AHEAD = 3


class ThreadRun:
    def __init__(self, folder, monkeypatch, nnodes=(1, 8), has_hub=True, **settings):
        for name, value in SHORT_TIMEOUTS.items():
            monkeypatch.setattr(timeouts, name, value)
        monkeypatch.setattr(watchdog, "os", SimpleNamespace(getpid=int, _exit=_end_this_node))
        links.install(monkeypatch, self._node_at_port)
        self.folder, self.nnodes = folder, nnodes
        usual = {"steps": 10**6, "evaluate_every": workload.EVALUATE_EVERY, "checkpoint_every_seconds": 86400}
        self.settings = rdzv.Settings(**usual | {"standby": "off"} | settings)
        self.mac = SimpleNamespace(folder=folder / "mac", run_folder=folder / "mac/outputs/runs/it")
        self.etcd = MemoryEtcdServer()
        self.hub = ThreadHub(self.mac.folder / "outputs") if has_hub else None
        self.nodes = {}
        self._furthest = 0
        self._stepping = threading.Lock()

    def node(self, name):
        return self.nodes.setdefault(name, Node(self, name))

    def start(self, names):
        """Gives the nodes once all of them train together. They rank in this order."""
        nodes = []
        for name in names:
            nodes.append(self.node(name).start())
            nodes[-1].until(lambda: sum("/members/" in key for key in list(self.etcd.entries)) >= len(nodes), "etcd")
        for node in nodes:
            node.trains(workers=len(nodes))
        return nodes

    @property
    def logs(self):
        return "\n".join(f"--- {name}\n{node.output[-2000:]}" for name, node in self.nodes.items())

    @property
    def saved_step(self):
        """On the coordinator."""
        return saved_step(self.mac)

    def note_step(self, number):
        with self._stepping:
            self._furthest = max(self._furthest, number)

    def at_a_coming_step(self, prepare):
        """Call `prepare` with the number of a step that no worker can reach until it returns."""
        with self._stepping:
            prepare(self._furthest + STEPS_AHEAD)

    def end_soon(self, prepare=lambda last_step: None):
        def set_length(last_step):
            self.steps = last_step
            prepare(last_step)
            for node in self.nodes.values():
                object.__setattr__(node.settings, "steps", last_step)

        self.at_a_coming_step(set_length)

    def finish(self, *nodes):
        self.end_soon()
        for node in nodes:
            node.wait()
        self.check(self.mac.run_folder if self.hub else nodes[0].run_folder)

    def check(self, run_folder):
        """The weights and the curve must be those of a plain loop."""
        expected = workload.plain_result(self.steps)
        job = SimpleNamespace(steps=self.steps, eval_every=workload.EVALUATE_EVERY, plain_result=lambda: expected)
        check_weights(run_folder, job)
        check_curve(run_folder, job)

    def close(self):
        for node in self.nodes.values():
            node.close()
        if self.hub:
            self.hub.close()

    def _node_at_port(self, port):
        return next((node for node in list(self.nodes.values()) if node.probe_port == port), None)


def _end_this_node(code):
    """In place of `os._exit`, on the watchdog's thread."""
    node = links.this_node.get()
    node.pull_cable()
    node.ending = "ended by its watchdog"
    threading.Event().wait()
