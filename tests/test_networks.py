"""Awkward home networks. In each, a run reaches the undisturbed weights, and the doctor names the cause."""

import json
import re

import pytest

from tests.harness.processes import until
from tests.workload.checker import check
from tests.workload.job import Job, arm, commits, trains
from tests.workload.run import JOB, Run, saved_step

pytestmark = pytest.mark.slow

LONG = {"job": JOB.but(eval_every=100), "pace": 1.2}


def diagnosis(process, code):
    """The checks, as text, and the links."""
    output = process.wait(code)
    health = json.loads(output[output.index("{") :])
    assert health["ok"] == (code == 0)
    text = "\n".join("{state} {name}: {detail} {fix}".format(**each) for each in health["checks"])
    return text, {(each["source"], each["target"]): each for each in health["links"]}


def test_a_firewall_nat_and_a_tunnel_each_bring_the_relay_and_its_reason(lan):
    run = Run(lan, "a", **LONG)
    (a,) = run.machines
    walled, hidden, far = lan.machine("walled"), lan.machine("hidden", behind_nat=True), lan.machine("far")
    walled.port.drop_inbound()
    far.dig_tunnel()
    cases = {
        hidden: r"a cannot reach hidden, as hidden \(172.20.0.\d\) is behind NAT",
        far: "a cannot reach far, as far comes in through a forwarded port",
        walled: r"(?s)a cannot reach walled, as a firewall drops connections to walled.*ufw allow from 10.77.0.0/24",
    }
    for pc, cause in cases.items():
        run.start(pc)
        trains(pc, workers=2)
        text, links = diagnosis(lan.mac.rdzv("doctor", "--json"), code=1)
        assert re.search(cause, text), text
        assert [links["a", pc.name]["reached"], links[pc.name, "a"]["reached"]] == [False, pc is not far]
        assert links[pc.name, "the hub"]["mbit_per_second"] > 0
        for node in (run.nodes[a], run.nodes[pc]):
            assert re.search(cause, node.output), node.output
        assert run.nodes[pc].count("Using the relay") == 1
        if pc is not walled:
            run.nodes[pc].ctrl_c()
            assert "The others go on" in run.nodes[pc].wait("failure")
    walled.port.allow_inbound()
    run.nodes[walled].expect("Using Gloo")
    run.finish(a, walled)


def test_a_useless_default_route_and_a_loopback_host_name_do_no_harm(lan):
    lan.serve()
    vpn, debian, job = lan.machine("vpn"), lan.machine("debian"), Job()
    vpn.port.add_useless_adapter()
    vpn.port.limit("100mbit")
    (debian.folder / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 debian\n")
    first = vpn.rdzv("doctor", "--json", "--nodes=2")
    first.expect("1 of 2 PCs are here")
    second = debian.rdzv("doctor", "--nodes=2")
    text, links = diagnosis(first, code=0)
    assert f"{vpn.address} on lan0, as that leads to the coordinator. The default route is on vpn0" in text
    assert "all 2 PCs reach each other" in text
    assert "warning speed: debian receives from vpn" in text
    assert links["debian", "vpn"]["mbit_per_second"] < 130  # no load can make a shaped link look faster than this
    assert re.search(
        r"(?s)debian resolves to 127.0.1.1.*\n debian +- +[\d.]+ ms, \d+ Mbit/s.*All is well", second.wait()
    )
    for node in [job.start(pc, nnodes=2) for pc in (vpn, debian)]:
        assert "Using Gloo" in node.wait()
    check(lan.mac.run_folder(), job)


def test_a_pc_whose_address_changes_returns_to_direct_links(lan):
    run = Run(lan, "ab", flags=["--max-restarts=1"], **LONG)
    a, b = run.machines
    b.port.change_address()
    run.nodes[a].expect("Regrouping")
    trains(b, workers=2)
    assert "relay" not in run.nodes[a].output + run.nodes[b].output
    assert f"This node's address is now {b.port.address}" in run.nodes[b].output
    text, _ = diagnosis(lan.mac.rdzv("doctor", "--json"), code=0)
    assert "all 2 PCs reach each other" in text
    arm(b, "reduction")  # its torchrun must know the new address too
    run.nodes[b].expect("Restarting this node's workers")
    trains(b, workers=2)
    run.finish(a, b)


def test_through_the_relay_a_port_that_drops_packets_or_a_sleeping_mac_costs_nothing_but_time(lan):
    """The streams fall silent here. In test_faults.py they are closed."""
    for name in "ab":
        lan.machine(name).port.drop_inbound("reject with tcp reset")
    run = Run(lan, "ab", **LONG)
    a, b = run.machines
    assert "a firewall refuses connections" in run.nodes[a].output
    b.port.lose_port(lan.port + 10, "drop")
    trains(a, workers=1)
    b.port.regain_ports()
    trains(b, workers=2)
    lan.coordinator.freeze()
    run.nodes[a].expect("No answer from etcd")
    until(lambda: saved_step(a) >= commits(a)[-1].step, "the save")
    lan.coordinator.thaw()
    trains(b, workers=2)
    run.finish(a, b)
    assert len({commit.pid for commit in commits(a)}) == 1


def test_an_ordinary_script_that_cannot_connect_is_told_why(lan):
    lan.serve()
    a, b = lan.machine("a"), lan.machine("b")
    b.port.drop_inbound()
    nodes = [pc.torchrun("--no-python", "sleep", "600", nnodes=2) for pc in (a, b)]
    nodes[0].expect("Warning: a cannot reach b, as a firewall drops")
