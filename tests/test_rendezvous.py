"""Ordinary scripts under real torchrun and real etcd."""

import os
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from torch.distributed.elastic.rendezvous import RendezvousParameters

from rdzv.base.addresses import Endpoint
from rdzv.base.errors import RdzvError, Unreachable
from rdzv.base.start_state import STATE_VARIABLE
from rdzv.base.threads import in_background
from rdzv.base.timeouts import timeouts
from rdzv.health.presence import Presence
from rdzv.health.probe_server import probe
from rdzv.torchrun.handler import Handler
from tests.harness.lab import BIN, MAIN, ROOT, WORKLOAD, etcd_path, free_port
from tests.harness.processes import is_alive, until
from tests.workload.checker import check
from tests.workload.job import Job, commits, trains

pytest_plugins = ["tests.harness.serving"]

ALL_GATHER = ROOT / "examples" / "all_gather.py"
DDP = WORKLOAD / "ddp.py"
SAY_RANK = "echo rank $RANK of $WORLD_SIZE, without Triton: $TORCH_DISABLE_NATIVE_JIT"
IDLE = ["--no-python", "sh", "-c", f"{SAY_RANK}; until [ -e stop ]; do sleep 0.1; done"]


@pytest.fixture
def handler(lab, monkeypatch):
    """Makes a node's handler in this process, as torchrun would, with no agent and no workers."""
    made = []

    def make(endpoint=None, nodes=(1, 8), **conf):
        made.append(Handler(RendezvousParameters("etcd", endpoint or lab.endpoint, "it", *nodes, **conf)))
        return made[-1]

    monkeypatch.setattr("rdzv.torchrun.handler.tidy_torchrun", lambda: None)
    monkeypatch.setattr(timeouts, "retry", 0.05)
    with mock.patch.dict(os.environ, RDZV_HOME=str(lab.home)):
        yield make
        for each in made:
            each.shutdown()


@pytest.mark.slow
def test_the_exact_command_works_every_time_and_before_the_coordinator(lan):
    def start(name, rank):
        line = f"torchrun --nnodes=2 --node_rank={rank} --nproc_per_node=1 --rdzv_backend=etcd"
        return lan.machine(name).start(*line.split(), f"--rdzv_endpoint={lan.endpoint}", ALL_GATHER)

    for name in ("pc-a", "pc-b"):
        lan.machine(name).port.add_useless_address()
    for attempt, names in enumerate([("pc-a", "pc-b"), ("pc-b", "pc-a")]):
        second = start(names[1], 1)
        if attempt == 0:
            second.expect(f"No answer from etcd at {lan.endpoint}")
            assert f"--rdzv_endpoint={lan.endpoint} " in lan.serve().output
            second.expect("Waiting for more nodes: 1 of 2")
        nodes = [start(names[0], 0), second]
        for rank, node in enumerate(nodes):
            output = node.wait()
            assert re.search(rf"\[rank {rank}\] world_size=2 device=(cpu|cuda) hostname={names[rank]}\n", output)
            assert f"[rank {rank}] gathered=[0, 1]\n" in output
            assert "Traceback" not in output
            assert "ignored" not in output


@pytest.mark.slow
def test_ddp_restarts_when_a_node_joins_dies_goes_silent_or_moves(lan):
    lan.etcd_by_hand()
    a, b, c = map(lan.machine, "abc")
    flags = ["--max-restarts=9"]  # DDP may crash at each change, before its agent has heard of it
    first, second = (each.torchrun(DDP, flags=flags) for each in (a, b))
    trains(a, workers=2)
    first.kill()
    trains(b, workers=1)
    third = c.torchrun(DDP, flags=flags)
    trains(b, workers=2)
    c.port.pull_cable()
    trains(b, workers=1)
    c.port.plug_cable()
    trains(c, workers=2)
    c.port.change_address()
    third.expect(f"Starting as node . of 2 nodes, at {c.port.address}")
    trains(c, workers=2)
    (b.folder / "stop").touch()
    second.wait()
    third.wait()


@pytest.mark.slow
def test_a_node_on_the_coordinators_machine_may_use_loopback(lan):
    lan.serve()
    job, loopback = Job(), [f"--rdzv_endpoint=127.0.0.1:{lan.port}"]
    for script in [[ALL_GATHER], [MAIN, *job.overrides()]]:
        local = lan.mac.torchrun(*script, nnodes=2, flags=loopback)
        remote = lan.machine("pc").torchrun(*script, nnodes=2, flags=["--node_rank=1"])
        local.wait()
        remote.wait()
    check(lan.mac.run_folder(), job)


@pytest.mark.slow
def test_nodes_with_different_numbers_of_workers_in_one_folder(lab, serve_here):
    serve_here()
    pc = lab.machine("pc")
    nodes = [pc.torchrun(ALL_GATHER, nnodes=2, flags=[f"--nproc_per_node={n}", f"--node_rank={n}"]) for n in (1, 2)]
    ranks = [sorted(re.findall(r"\[rank (\d)\] gathered=\[0, 1, 2\]", node.wait())) for node in nodes]
    assert ranks == [["0"], ["1", "2"]]


@pytest.mark.slow
def test_a_failed_node_does_not_close_the_run_and_a_spare_steps_in(lab, serve_here):
    serve_here()
    first, second = (lab.machine(name).torchrun(*IDLE, nnodes=2) for name in "ab")
    first.expect("rank . of 2")
    spares = [lab.machine(name).torchrun(*IDLE, nnodes=2) for name in "cd"]
    for spare in spares:
        spare.expect("Waiting as a spare")
    second.children("stop")[0].kill()
    output = second.wait("failure")
    assert "killed by SIGKILL" in output
    assert "Traceback" not in output
    first.expect("rank . of 2", times=2)
    for name in "acd":
        (lab.machine(name).folder / "stop").touch()
    first.wait()
    assert sorted("did not need this node" in spare.wait() for spare in spares) == [False, True]


@pytest.mark.slow
def test_workers_do_not_outlive_a_killed_agent_and_ctrl_c_is_quiet(lab, serve_here):
    serve_here()
    killed, stopped = (lab.machine(name).torchrun(*IDLE, nnodes=1, flags=[f"--rdzv_id={name}"]) for name in "ab")
    for node in (killed, stopped):
        node.expect("rank 0 of 1, without Triton: 1")
    family = killed.family() + stopped.family()
    killed.popen.kill()
    stopped.ctrl_c()
    assert "Traceback" not in stopped.wait("failure")
    until(lambda: not any(map(is_alive, family)), "the workers to end")


@pytest.mark.slow
def test_an_etcd_restart_does_not_restart_an_ordinary_script(lab, serve_here):
    serve_here()
    nodes = [lab.machine(name).torchrun(DDP, nnodes=2) for name in "ab"]
    a = lab.machine("a")
    trains(a, workers=2)
    serve_here()
    trains(a, workers=2, steps=120)  # longer than a node's lease
    (a.folder / "stop").touch()
    for node in nodes:
        node.wait()
    assert len({commit.pid for commit in commits(a)}) == 1


@pytest.mark.slow
def test_several_endpoints_fail_over(lab, handler):
    clients, peers = ([f"http://127.0.0.1:{free_port()}" for _ in range(3)] for _ in range(2))
    cluster = ",".join(f"m{n}={url}" for n, url in enumerate(peers))
    members = [
        lab.mac.start(
            etcd_path(),
            f"--name=m{n}",
            f"--initial-cluster={cluster}",
            *(f"--{flag}={clients[n]}" for flag in ("listen-client-urls", "advertise-client-urls")),
            *(f"--{flag}={peers[n]}" for flag in ("listen-peer-urls", "initial-advertise-peer-urls")),
        )
        for n in range(3)
    ]
    lab.endpoint = ",".join(url.removeprefix("http://") for url in clients)
    first = handler(last_call_timeout=0)
    assert first.next_rendezvous().world_size == 1
    members[0].kill()
    joining = in_background(handler().next_rendezvous, "second")
    until(first.num_nodes_waiting, "the first node to notice the second")
    assert first.next_rendezvous().world_size == joining.result().world_size == 2


@pytest.mark.slow
def test_torchs_own_handler_still_trains(lab, serve_here, capsys):
    serve_here(is_open=True)
    if "v2 API on" not in capsys.readouterr().out:
        pytest.skip("this etcd has no v2 API")
    job = Job()
    options = {"nnodes": 2, "env": {"RDZV_STOCK": 1}, "flags": ["--local-addr=127.0.0.1", "--rdzv_id=stock"]}
    for node in [job.start(lab.machine(name), **options) for name in "ab"]:
        assert "Starting as node" not in node.wait()
    assert commits(lab.machine("a"))[-1].workers == 2
    check(lab.machine("a").run_folder("stock"), job)


@pytest.mark.slow
def test_another_launcher_gives_a_fixed_group(lab):
    job, pc = Job(), lab.machine("pc")
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
    pc.start(BIN / "torchrun", *flags, MAIN, *job.overrides()).wait()
    assert commits(pc)[-1].workers == 2
    check(pc.run_folder("toy-*"), job)


@pytest.mark.slow
def test_a_node_that_gives_up_ends_in_one_clear_message(lab):
    output = lab.machine("pc").torchrun(ALL_GATHER, flags=["--rdzv_conf=timeout=0.1"]).wait("failure")
    assert output.count("Gave up after 0.1 s") == 1
    assert "Traceback" not in output


def test_a_wrong_endpoint_or_setting_is_explained(handler):
    with pytest.raises(RdzvError, match="is not an address"):
        handler("MAC_IP:2379")
    with pytest.raises(RdzvError, match="timeout=soon"):
        handler(timeout="soon")
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with pytest.raises(RdzvError, match="is not etcd"):
            handler(f"127.0.0.1:{server.server_port}").next_rendezvous()
        server.shutdown()


def test_a_node_that_waits_for_more_tells_whoever_started_it(lab, serve_here, handler):
    serve_here()
    os.environ[STATE_VARIABLE] = str(state := lab.folder / "state")
    first = in_background(handler(nodes=(2, 2)).next_rendezvous, "first")
    until(state.exists, "the node's state", 60)
    assert handler(nodes=(2, 2)).next_rendezvous().world_size == first.result().world_size == 2
    assert state.read_text() == "waiting"


def test_a_connection_that_breaks_halfway_leaves_no_port_open(serve_here, handler, monkeypatch):
    def break_off(presence):
        members.append(presence.member)
        raise Unreachable("The Mac has gone to sleep.")

    serve_here()
    members = []
    monkeypatch.setattr(Presence, "join_surveys", break_off)
    with pytest.raises(Unreachable, match="sleep"):
        handler()._connect()
    assert probe(members[0].id, Endpoint("127.0.0.1", members[0].port), timeout=5).failure == "refused"
