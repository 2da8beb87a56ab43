"""`rdzv launch`: the hosts file, the copy over SSH, the installer, and how a node's start is reported."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import rdzv
from rdzv.membership.records import Generation, Member, View
from rdzv.tools.ssh.hosts import Host, read_hosts
from rdzv.torchrun.node_state import node_state
from tests.harness.lab import BIN
from tests.harness.processes import until
from tests.harness.ssh import ODD, Ssh, copy_project, lend_packages
from tests.workload.checker import check
from tests.workload.job import Job


@pytest.mark.slow
def test_a_whole_run_with_only_commands_typed_on_the_mac(lan):
    def typed(command, *arguments, code=0):
        return lan.mac.start(BIN / "rdzv", command, *arguments, env=ssh.environment).wait(code)

    def launch(*arguments, code=0):
        return typed("launch", f"--ssh-config={ssh.config}", *arguments, code=code)

    def watch(names):
        def shows():
            (run,) = json.loads(typed("status", "mine", "--json"))["runs"]
            training = [node["name"] for node in run["nodes"] if node["samples_per_second"]]
            return training == list(names) and len(run["nodes"]) == len(names) and run

        return until(shows, f"{names} to train")

    ssh, mac, (a, b, off) = Ssh(lan), lan.mac.folder, map(lan.machine, ["a", "b", "off"])
    for pc in (a, b):
        ssh.serve_on(pc)
    copy_project(mac)
    (mac / "pace").write_text("0.2")
    hosts = f'# our PCs\r\n{a.address}\r\nroot@{b.address} folder="my rdzv" port=22\r\n'
    (mac / "hosts.txt").write_text(f"{hosts}{off.address}\r\n", encoding="utf-16")
    lan.serve()
    job = Job(steps=100_000, schedule="constant")

    output = launch("--name=mine", *job.overrides(), code=1)
    assert re.search(rf"(?s){off.address}: NOT started.*Connection refused.*2 of 3 PCs started", output)
    assert output.count(": trains\n") == 2
    run = watch("ab")
    assert run["state"] == "training"
    assert sum(node["share"] for node in run["nodes"]) == pytest.approx(1, abs=0.4)  # each tells of its last steps
    assert run["seconds_left"] > 0.2 * 90_000
    assert re.search(r"(?s)mine: training, step \d+/100000, loss .* left.* a +Linux", typed("status"))
    (mac / "hosts.txt").write_text(hosts)
    assert launch("--name=mine", code=1).count("running there already") == 2
    assert "Stop it first" in typed("remove", "mine", code=1)

    assert "It has: a, b." in typed("stop", "mine", "--node=c", code=1)
    typed("stop", "mine", "--node=b")
    watch("a")
    saved = int(re.search(r"safe at step (\d+)", typed("stop", "mine"))[1])
    assert re.search(rf"mine +stopped +{saved}/100000", typed("runs"))
    until(lambda: not list(lan.folder.glob("machines/*/*/outputs/launch.json")), "both nodes to end with 0")

    (mac / "pace").unlink()
    job = job.but(steps=saved + 20)
    launch("--name=mine", "--nnodes=2", *job.overrides())
    timeline = typed("logs", "mine", "--follow")
    events = [
        "Training with 2 workers",
        "b +Left run mine",
        f"step {saved} is safe",
        f"Resuming from step {saved}",
        "has finished",
    ]
    assert re.search(".*".join(events), timeline, re.DOTALL), timeline
    assert set(re.findall(r"(?m)^\S+ \S+  (\S+)", typed("logs", "mine", "--node=b"))) == {"b"}
    typed("export", "mine", "model.safetensors")
    torch.testing.assert_close(
        load_file(mac / "model.safetensors"), dict(job.plain_result().weights), rtol=0, atol=1e-9
    )
    check(lan.mac.run_folder(), job)
    typed("remove", "mine")
    assert "no runs yet" in typed("runs")
    assert [path.read_text() for path in lan.folder.glob("machines/*/*/installs")] == ["x", "x"]
    assert not list(lan.folder.glob("machines/[ab]/*/outputs/token"))


@pytest.mark.slow
def test_a_launch_runs_the_real_installer_on_a_bare_pc_and_passes_arguments_unchanged(lan):
    """The libraries are lent to the PC, so pip fetches nothing. It builds .venv, and installs rdzv and its handler."""
    ssh, mac, pc = Ssh(lan), lan.mac.folder, lan.machine("pc")
    ssh.serve_on(pc, lend_packages(lan.folder / "packages"))
    copy_project(mac, real_installer=True)
    (mac / "hosts.txt").write_text(pc.address)
    (mac / "echo.py").write_text("import json, sys, rdzv\nprint(sys.prefix, json.dumps(sys.argv[1:]))")
    lan.serve()
    flags = [f"--ssh-config={ssh.config}", "--script=echo.py", "--nnodes=1"]
    output = lan.mac.start(BIN / "rdzv", "launch", *flags, *ODD, env=ssh.environment).wait()
    assert "Starting as node 0 of 1 node" in output
    assert f"{pc.folder_from_inside}/rdzv-node/.venv {json.dumps(ODD)}" in output
    assert (pc.folder / "rdzv-node/.venv/bin/rdzv").exists()


def view(ids, generation=(), **fields):
    """Each member is on the node that its id starts with."""
    members = {id_: Member(id=id_, node=id_[0], name=id_, address="::1", **fields) for id_ in ids}
    return View(members, Generation(id="g", parent=None, members=tuple(generation)) if generation else None)


@pytest.mark.parametrize(
    ("nodes", "workers", "expected"),
    [
        (view(""), view(""), None),
        (view("b"), view(""), None),
        (view("b", min_nodes=2, max_nodes=2), view(""), "waiting"),
        (view("ab", "a"), view(["a0"], ["a0"]), "spare"),
        (view("ab", max_nodes=2), view(["a0", "b0"], ["a0"]), None),
        (view("ab", max_nodes=2), view(["a0", "b0"], ["a0", "b0"]), "training"),
    ],
)
def test_a_node_has_started_once_it_trains_or_has_to_wait(nodes, workers, expected):
    assert node_state("b", nodes, workers) == expected


HOSTS = "# Zoë's PCs\n\nme@den  # the big one\nattic folder=\"C:\\Users\\Zoë O'Hara\\rdzv\" workers=2\tport=2222\n"


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r\n")]
)
def test_the_hosts_file_and_yaml_read_the_same_however_they_were_saved(tmp_path, train_here, encoding, newline):
    (tmp_path / "hosts.txt").write_text(HOSTS, encoding=encoding, newline=newline)
    attic = Host(destination="attic", folder="C:\\Users\\Zoë O'Hara\\rdzv", workers=2, port=2222)
    assert read_hosts(tmp_path / "hosts.txt") == [Host(destination="me@den"), attic]
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(
        "# @package _global_\nseed: Zoë\n", encoding=encoding, newline=newline
    )
    with pytest.raises(rdzv.RdzvError, match=r"^seed=Zoë: "):
        train_here(f"--config-dir={tmp_path}", "experiment=mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no PC"),
        ("-oProxyCommand", "line 1: destination"),
        ("a\na", "line 2: a is listed twice"),
        ("a gpus=2", "gpus"),
        ("a folder=", "folder"),
        ("a folder=my rdzv", "quotes round"),
        ('a folder="b', "quotation"),
    ],
)
def test_a_bad_hosts_file_is_explained(tmp_path, text, message):
    (tmp_path / "hosts.txt").write_text(text)
    with pytest.raises(rdzv.RdzvError, match=message):
        read_hosts(tmp_path / "hosts.txt")
