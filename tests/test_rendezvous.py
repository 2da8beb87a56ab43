"""Ordinary scripts under real torchrun and real etcd."""

import re
import sys
from types import SimpleNamespace

import pytest

from rdzv.base.addresses import Endpoint
from rdzv.base.errors import Unreachable
from rdzv.health.presence import Presence
from rdzv.health.probe_server import probe
from rdzv.torchrun.handler import Handler
from tests.harness.lab import BIN, MAIN, ROOT, WORKLOAD, etcd_path, free_port
from tests.harness.processes import is_alive, until
from tests.workload.checker import check
from tests.workload.job import Job, commits, trains

pytestmark = pytest.mark.slow

ALL_GATHER = ROOT / "examples" / "all_gather.py"
DDP = WORKLOAD / "ddp.py"
GREETING = "echo rank $RANK of $WORLD_SIZE, without Triton: $TORCH_DISABLE_NATIVE_JIT"
IDLE = ["--no-python", "sh", "-c", f"{GREETING}; until [ -e stop ]; do sleep 0.1; done"]


def test_the_exact_line_works_every_time_and_before_the_coordinator(lan):
    def start(name, rank):
        line = f"torchrun --nnodes=2 --node_rank={rank} --nproc_per_node=1 --rdzv_backend=etcd"
        return lan.machine(name).start(*line.split(), f"--rdzv_endpoint={lan.endpoint}", ALL_GATHER)

    for name in ("pc-a", "pc-b"):
        lan.machine(name).port.add_useless_address()
    for attempt, names in enumerate([("pc-a", "pc-b"), ("pc-b", "pc-a"), ("pc-a", "pc-b")]):
        second = start(names[1], 1)
        if attempt == 0:
            second.expect(f"No answer from etcd at {lan.endpoint}")
            lan.serve()
            second.expect("Waiting for more nodes: 1 of 2")
        nodes = [start(names[0], 0), second]
        for rank, node in enumerate(nodes):
            output = node.wait()
            assert re.search(rf"\[rank {rank}\] world_size=2 device=(cpu|cuda) hostname={names[rank]}\n", output)
            assert f"[rank {rank}] gathered=[0, 1]\n" in output
            assert "Traceback" not in output
            assert "ignored" not in output


def test_ddp_restarts_when_a_node_joins_dies_goes_silent_or_moves(lan):
    lan.etcd_by_hand()
    a, b, c = map(lan.machine, "abc")
    flags = ["--max-restarts=9"]  # DDP may crash at each change, before its agent has heard of it
    first, second = (each.torchrun(DDP, flags=flags) for each in (a, b))
    trains(a, workers=2)
    third = c.torchrun(DDP, flags=flags)
    trains(a, workers=3)
    first.kill()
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


def test_a_node_on_the_coordinators_machine_may_use_loopback(lan):
    lan.serve()
    job, loopback = Job(), [f"--rdzv_endpoint=127.0.0.1:{lan.port}"]
    for script in [[ALL_GATHER], [MAIN, *job.overrides()]]:
        local = lan.mac.torchrun(*script, nnodes=2, flags=loopback)
        remote = lan.machine("pc").torchrun(*script, nnodes=2, flags=["--node_rank=1"])
        local.wait()
        remote.wait()
    check(lan.mac.run_folder(), job)


def test_nodes_with_different_numbers_of_workers_in_one_folder(lab):
    lab.serve()
    pc = lab.machine("pc")
    nodes = [pc.torchrun(ALL_GATHER, nnodes=2, flags=[f"--nproc_per_node={n}", f"--node_rank={n}"]) for n in (1, 2)]
    ranks = [sorted(re.findall(r"\[rank (\d)\] gathered=\[0, 1, 2\]", node.wait())) for node in nodes]
    assert ranks == [["0"], ["1", "2"]]


def test_a_failed_node_does_not_close_the_run_and_a_spare_steps_in(lab):
    lab.serve()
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


def test_workers_do_not_outlive_a_killed_agent_and_ctrl_c_is_quiet(lab):
    lab.serve()
    killed, stopped = (lab.machine(name).torchrun(*IDLE, nnodes=1, flags=[f"--rdzv_id={name}"]) for name in "ab")
    for node in (killed, stopped):
        node.expect("rank 0 of 1, without Triton: 1")
    family = killed.family() + stopped.family()
    killed.popen.kill()
    stopped.ctrl_c()
    assert "Traceback" not in stopped.wait("failure")
    until(lambda: not any(map(is_alive, family)), "the workers to end")


def test_an_etcd_restart_does_not_restart_an_ordinary_script(lab):
    lab.serve()
    nodes = [lab.machine(name).torchrun(DDP, nnodes=2) for name in "ab"]
    a = lab.machine("a")
    trains(a, workers=2)
    lab.coordinator.kill()
    lab.serve()
    trains(a, workers=2, steps=120)  # longer than a node's lease
    (a.folder / "stop").touch()
    for node in nodes:
        node.wait()
    assert len({commit.pid for commit in commits(a)}) == 1


def test_several_endpoints_fail_over(lab):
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
    first = lab.machine("a").torchrun(*IDLE)
    first.expect("rank 0 of 1")
    members[0].kill()
    second = lab.machine("b").torchrun(*IDLE)
    for node in (first, second):
        node.expect("rank . of 2")


def test_torchs_own_handler_still_trains(lab):
    if "v2 API on" not in lab.serve("--open").output:
        pytest.skip("this etcd has no v2 API")
    job = Job()
    options = {"nnodes": 2, "env": {"RDZV_STOCK": 1}, "flags": ["--local-addr=127.0.0.1", "--rdzv_id=stock"]}
    for node in [job.start(lab.machine(name), **options) for name in "ab"]:
        assert "Starting as node" not in node.wait()
    assert commits(lab.machine("a"))[-1].workers == 2
    check(lab.machine("a").run_folder("stock"), job)


def test_another_launcher_gives_a_fixed_group(lab):
    job, pc = Job(), lab.machine("pc")
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
    pc.start(BIN / "torchrun", *flags, MAIN, *job.overrides()).wait()
    assert commits(pc)[-1].workers == 2
    check(pc.run_folder("toy-*"), job)


def test_no_etcd_and_not_etcd_end_in_one_clear_message(lab):
    pc, port = lab.machine("pc"), free_port()
    pc.start(sys.executable, "-u", "-m", "http.server", "--bind=127.0.0.1", port).expect("Serving")
    cases = {
        "Gave up after 1 s": ["--rdzv_conf=timeout=1"],
        "is not etcd": [f"--rdzv_endpoint=127.0.0.1:{port}"],
        "is not an address": ["--rdzv_endpoint=MAC_IP:2379"],
        "timeout=soon": ["--rdzv_conf=timeout=soon"],
    }
    for message, node in [(message, pc.torchrun(ALL_GATHER, flags=flags)) for message, flags in cases.items()]:
        output = node.wait("failure")
        assert output.count(message) == 1
        assert "Traceback" not in output


def test_a_connection_that_breaks_halfway_leaves_no_port_open(lab, monkeypatch):
    def break_off(presence):
        ports.append(presence.member.port)
        raise Unreachable("The Mac has gone to sleep.")

    lab.serve()
    ports, launch = [], SimpleNamespace(access=lab.access(), node="a", rdzv_id="it")
    monkeypatch.setattr(Presence, "stand_by", break_off)
    with pytest.raises(Unreachable, match="sleep"):
        Handler._connect(SimpleNamespace(_launch=launch))
    assert probe("a", Endpoint("127.0.0.1", ports[0]), timeout=5).failure == "refused"
