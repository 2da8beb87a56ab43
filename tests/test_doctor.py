"""The doctor on one machine, and its reasoning. tests/test_networks.py has it on a LAN."""

import json
import os
import socket
import sys
import threading

import psutil
import pytest
import torch

import rdzv
from rdzv.base.errors import Unreachable
from rdzv.base.timeouts import timeouts
from rdzv.client.etcd import Etcd
from rdzv.formats.hub_messages import HubInfo
from rdzv.group.systems import mixed_systems
from rdzv.health.causes import causes
from rdzv.membership.place import Place, locate
from rdzv.membership.records import Member
from rdzv.tools.doctor import machine, trial
from rdzv.tools.doctor.links import version_checks
from rdzv.tools.doctor.report import show
from rdzv.tools.doctor.results import Link, failed, passed
from rdzv.tools.ssh import deploy
from tests.harness.lab import ROOT
from tests.harness.processes import is_alive

pytest_plugins = ["tests.harness.serving"]


@pytest.fixture
def examine(lab, monkeypatch):
    """Gives the checks that did not pass. torch's trial takes seconds, and has its own test."""
    monkeypatch.setenv("RDZV_HOME", str(lab.home))
    monkeypatch.setattr(machine, "torch", lambda: passed("torch", ""))
    monkeypatch.setattr(timeouts, "doctor_gathering", 0)

    def examine(state="failed", endpoint=None):
        health = rdzv.check_health(endpoint or lab.endpoint)
        return {check.name: f"{check.detail} {check.fix}" for check in health.checks if check.state == state}

    return examine


def test_it_tells_a_coordinator_that_is_missing_well_frozen_or_strange(lab, serve_here, examine, monkeypatch):
    assert "Is `make etcd` running" in examine()["etcd"]
    assert "is not an address" in examine(endpoint="MAC_IP:2379")["etcd"]
    serve_here()
    assert examine() == {}
    assert {"pairing", "etcd", "etcd write", "round trip", "hub", "address", "versions"} <= examine("ok").keys()
    (etcd,) = [child for child in psutil.Process().children() if child.name() == "etcd" and is_alive(child)]
    etcd.suspend()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(timeouts, "connect", 0.2)
            assert "timed out" in examine()["etcd"]
    finally:
        etcd.resume()
    monkeypatch.setenv("RDZV_ADDRESS", "10.9.9.9")
    assert "is not an address of this machine" in examine()["address"]
    monkeypatch.setenv("RDZV_HOME", str(lab.folder / "own"))
    assert "rdzv pair" in examine()["pairing"]


def test_it_finds_an_open_etcd_that_is_full(lab, examine):
    lab.etcd_by_hand("--quota-backend-bytes=100000").expect("serving")
    assert {"pairing", "hub"} <= examine("warning").keys()
    assert examine("ok")["etcd v2 API"].startswith("off")
    with pytest.raises(Unreachable, match="space exceeded"):
        Etcd(lab.access()).put("large", bytes(200_000))
    failures = examine()
    assert "NOSPACE" in failures["etcd alarms"]
    assert "etcd write" in failures


def test_it_sees_the_v2_api(serve_here, examine, capsys):
    serve_here(is_open=True)
    has_it = "v2 API on" in capsys.readouterr().out
    assert examine("ok")["etcd v2 API"].startswith("on" if has_it else "off")


@pytest.mark.slow
def test_a_broken_torch_fails_with_json_and_an_exit_code(lab, serve_here):
    serve_here()
    (lab.mac.folder / "torch.py").write_text("raise OSError('no such library')")
    health = json.loads(
        lab.mac.rdzv("doctor", "--json", env={"PYTHONPATH": f"{lab.mac.folder}:{os.environ['PYTHONPATH']}"}).wait(1)
    )
    ((name, detail, fix),) = [
        (each["name"], each["detail"], each["fix"]) for each in health["checks"] if each["state"] == "failed"
    ]
    assert (health["ok"], name) == (False, "torch")
    assert "no such library" in detail
    assert "install.py" in fix


def test_the_trial_uses_the_device_from_one_thread_only(monkeypatch, capsys):
    """Two at once abort the process on MPS."""
    device, threads, full = torch.device("cpu", 0), [], torch.full

    def note(*arguments, **options):
        if options["device"] == device:
            threads.append(threading.current_thread())
        return full(*arguments, **options)

    monkeypatch.setattr("rdzv.base.devices.pick_device", lambda: device)
    monkeypatch.setattr(torch, "full", note)
    trial.main()
    assert threads == [threading.current_thread()]
    assert "Gloo starts" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "darwin" or torch.cuda.is_available(), reason="needs a machine with only a CPU")
def test_an_mps_that_is_listed_and_cannot_allocate_is_passed_over(monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    trial.main()
    assert "works on the CPU" in capsys.readouterr().err
    with pytest.raises(rdzv.RdzvError, match="The device mps does not work here"):
        rdzv.pick_device("mps")


@pytest.mark.parametrize(("processor", "fix"), [("arm64", "install.py"), ("x86_64", "")])
def test_a_mac_without_torch_is_sent_to_the_installer_only_if_that_helps(monkeypatch, processor, fix):
    monkeypatch.setattr(machine, "find_spec", lambda _: None)
    monkeypatch.setattr(machine.platform, "machine", lambda: processor)
    monkeypatch.setattr(sys, "platform", "darwin")
    check = machine.torch()
    assert "can only coordinate" in check.detail
    assert check.fix[-10:] == fix


def member(name, system="Linux", route="plain"):
    return Member(id=name, node=name, name=name, address="10.0.0.2", place=Place(system=system, route=route))


@pytest.mark.parametrize(
    ("system", "route", "failure", "words"),
    [
        ("Windows", "plain", "silent", "New-NetFirewallRule"),
        ("macOS", "plain", "refused", "System Settings > Network > Firewall"),
        ("WSL2", "translated", "silent", "networkingMode=mirrored"),
        ("WSL2", "plain", "silent", "Set-NetFirewallHyperVVMSetting"),
        ("Linux", "set by hand", "no route", "unset RDZV_ADDRESS"),
        ("Linux", "plain", "no route", "turn off any VPN"),
    ],
)
def test_each_system_gets_its_own_fix(system, route, failure, words):
    (cause,) = causes([member("a"), member("b", system, route)], [{"b": failure}, {}])
    assert cause.what.startswith("a cannot reach b")
    assert words in cause.fix


def test_the_fix_for_windows_removes_a_block_rule_as_the_manual_does():
    (cause,) = causes([member("a"), member("b", "Windows")], [{"b": "silent"}, {}])
    commands = "\n".join(line.strip() for line in cause.fix.splitlines() if line.startswith("  "))
    assert "Action -eq Block | Remove-NetFirewallRule" in commands
    manual = (ROOT / "docs/windows.md").read_text(encoding="utf-8")
    assert commands in manual
    assert "-NetworkCategory Private" in manual.partition("## 2.")[0], "SSH needs it, and a launch does step 2"


@pytest.mark.parametrize("reason", ["Operation timed out", "Connection refused"])
def test_ssh_that_gets_no_answer_points_to_the_network_profile(tmp_path, reason):
    ssh = [sys.executable, "-c", f"print('ssh: connect to host pc port 22: {reason}'); exit(255)"]
    with (tmp_path / "program").open("wb+") as program:
        assert ("marked as public" in deploy._run(ssh, "pc", program)) == ("timed out" in reason)


def test_wsl2_is_linux_to_gloo_and_an_override_is_noticed(monkeypatch):
    assert not mixed_systems([member("a"), member("b", "WSL2")])
    assert mixed_systems([member("a", "macOS"), member("b", "Windows")])
    hub_info = HubInfo(
        name=socket.gethostname(), machine="a namesake", clock=0, seen_as="10.0.0.2", free_bytes=0, versions={}
    )
    monkeypatch.setenv("RDZV_ADDRESS", "set")
    assert [locate(address, hub_info).route for address in ("10.0.0.2", "10.8.0.2")] == ["plain", "set by hand"]


def test_only_a_difference_in_the_nodes_code_is_a_failure():
    def states(a, b, mac):
        return [check.state for check in version_checks({"a": a, "b": b}, mac)]

    one, other = {"rdzv": "1", "torch": "1"}, {"rdzv": "2", "torch": "1"}
    assert states(one, one, one | {"torch": "none"}) == ["ok"]
    assert states(one, one | {"torch": "2"}, other) == ["warning", "warning"]
    assert states(one, other, one) == ["failed"]
    assert [machine.disk("disk", free, "").state for free in (1e7, 1e9, 1e11)] == ["failed", "warning", "ok"]


def test_a_name_is_no_markup(capsys):
    name = "[/bold]"
    show(rdzv.Health(checks=[failed("links", f"{name}\x1b")], links=[Link(source=name, target="b", reached=False)]))
    output = capsys.readouterr().out
    assert output.count(name) == 3
    assert "\x1b" not in output
