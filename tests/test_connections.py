"""How workers connect, and tell a dead peer from a busy one. On threads; test_faults.py has real processes."""

import signal
import socket
import threading
import time
from contextlib import closing
from datetime import timedelta
from functools import partial

import pytest
import torch.distributed as dist

from rdzv.base.addresses import Endpoint
from rdzv.base.threads import in_background
from rdzv.base.timeouts import timeouts
from rdzv.group import gloo
from rdzv.group.backend import staged_gloo
from rdzv.health import stand_in, watchdog
from rdzv.health.probe_server import ProbeServer
from rdzv.health.prober import Prober, Target
from rdzv.health.pulse import TICK_SECONDS, Pulse, Pulses
from tests.harness.processes import until


@pytest.mark.parametrize(
    "connect",
    [
        lambda store, rank: gloo.GlooGroup(store, rank, ["a", "b"], "127.0.0.1", lambda _: None),
        lambda store, rank: staged_gloo("127.0.0.1", store, rank, 2, timedelta(minutes=30)),
    ],
    ids=["for a Replica", "for a plain script"],
)
def test_a_connect_that_never_returns_is_given_up(connect, tmp_path, monkeypatch):
    """As Gloo's does on Windows and macOS."""
    monkeypatch.setattr(dist.ProcessGroupGloo, "__init__", lambda *_: threading.Event().wait())
    monkeypatch.setattr(timeouts, "gloo_connect", 0.1)
    tries = [in_background(partial(connect, dist.FileStore(str(tmp_path / "store"), 2), n), "try") for n in (0, 1)]
    for each in tries:
        with pytest.raises(gloo.CannotConnect, match=r"no connection after 0\.1 s"):
            each.result(20)


def target_of(port, node_port=0):
    return Target("peer", Endpoint("127.0.0.1", port), "node", Endpoint("127.0.0.1", node_port), "127.0.0.1")


def found(prober, target, state):
    since = time.monotonic()
    return until(lambda: (each := prober.ask(target, since)) and each.state == state and each, state, seconds=60)


def test_a_death_shows_where_a_closed_port_is_silent(lan):
    script = """
import os, signal
from rdzv.base.addresses import Endpoint
from rdzv.health.probe_server import ProbeServer, probe
from rdzv.health.prober import Prober, Target
from tests.harness.processes import until

reader, writer = os.pipe()
if not (peer := os.fork()):
    server = ProbeServer("peer", "127.0.0.1")
    os.write(writer, b"%d" % server.port)
    until(lambda: server._idle, "a connection", seconds=30)
    os.kill(os.getpid(), signal.SIGKILL)
server, prober = Endpoint("127.0.0.1", int(os.read(reader, 9))), Prober()
prober.ask(Target("peer", server, "node", server, "127.0.0.1"), 0)
until(lambda: "peer" in prober.died_at, "the death", seconds=30)
assert probe("peer", server, 0.3).failure == "silent"
"""
    pc = lan.machine("pc")
    pc.port.silence_closed_ports()
    pc.python("-c", script).wait()


def test_an_idle_connection_that_breaks_while_the_peer_answers_is_no_death(monkeypatch):
    monkeypatch.setattr(timeouts, "confirm_death", 30)
    with closing(ProbeServer("peer", "127.0.0.1")) as server, closing(Prober()) as prober:
        found(prober, target := target_of(server.port), "well")
        (first,) = until(lambda: server._idle.copy(), "a connection")
        first.shutdown(socket.SHUT_RDWR)
        until(lambda: server._idle - {first}, "another connection", seconds=60)
        assert prober.answers(target)
        server.close()
        found(prober, target, "gone")


def test_a_mute_worker_is_well_for_as_long_as_its_node_names_it(monkeypatch):
    monkeypatch.setattr(timeouts, "probes", (0.1, 0.1, 0.1))
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        closing(ProbeServer("node", "127.0.0.1", lambda: "sibling peer")) as node,
        closing(Prober()) as prober,
    ):
        target = target_of(mute.getsockname()[1], node.port)
        assert found(prober, target, "well").is_from_node
        node.note = lambda: "sibling"
        found(prober, target, "unreachable")


def test_torchrun_counts_a_hold_of_the_gil_so_the_deadline_is_learnt_but_not_a_suspension(lab):
    script = """
import ctypes, os, signal, sys
from rdzv.health.pulse import open_pulse
from rdzv.health.watchdog import Watchdog
signal.signal(signal.SIGUSR1, lambda *_: None)
dog = Watchdog(bool, bool)
dog.begin("training")
dog.share(open_pulse(sys.argv[1], 1), "peer")
ctypes.PyDLL(None).pause()
dog.made_progress()
print("deadline", dog.activity().deadline, flush=True)
"""
    pulses = Pulses(2)
    process, pulse = lab.machine("pc").python("-c", script, pulses.name), pulses.each[1]
    until(lambda: pulse.pid, "the work")
    worker = stand_in._Worker(pulse)
    until(lambda: worker.tick() and pulse.seconds > 3, "a long hold")
    process.freeze()
    until(lambda: not worker.is_running, "the suspension")
    assert not worker.tick()
    process.thaw()
    until(lambda: process.popen.send_signal(signal.SIGUSR1) or "deadline" in process.output, "the end of the call")
    assert float(process.expect(r"deadline (\S+)")[1]) > 30


def test_a_hold_of_the_gil_in_the_compiler_counts_as_little_as_the_rest_of_it(monkeypatch):
    monkeypatch.setattr(watchdog, "is_compiling", lambda _: True)
    with closing(watchdog.Watchdog(bool, bool)) as dog:
        dog.share(pulse := Pulse(), "peer")
        dog.begin("training")
        until(lambda: pulse.seconds, "a tick")
        worker = stand_in._Worker(pulse)
        until(worker.tick, "two looks between one tick and the next")
        assert pulse.held_seconds == TICK_SECONDS / watchdog.COMPILER_SLACK
