"""Running the cluster from the Mac."""

import json
import os
import re
import sys
from types import SimpleNamespace

import nbformat
import pytest
import torch
import urllib3
from rich.console import Console
from safetensors.torch import load_file

import rdzv
from rdzv.formats.hub_messages import StoredRun
from rdzv.membership.status import NodeReport, WorkerReport
from rdzv.tools.control.status import describe
from rdzv.tools.control.tables import status_view
from rdzv.tools.ssh.hosts import Host, read_hosts
from rdzv.torchrun import machine_status
from tests.harness.lab import BIN, ROOT, free_port
from tests.harness.processes import until
from tests.harness.ssh import ODD, Ssh, copy_project
from tests.workload.checker import check, curves
from tests.workload.job import Job, arm, full_speed, trains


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

    until(lambda: not list(lan.folder.glob("machines/*/*/outputs/launch.json")), "both nodes to end with 0")
    (mac / "hosts.txt").write_text(a.address)
    (mac / "echo.py").write_text("import json, sys\nprint(json.dumps(sys.argv[1:]))")
    assert json.dumps(ODD) in launch("--script=echo.py", "--nnodes=1", *ODD)
    assert [path.read_text() for path in lan.folder.glob("machines/*/*/installs")] == ["x", "x"]
    assert not list(lan.folder.glob("machines/[ab]/*/outputs/token"))


@pytest.mark.slow
def test_status_says_who_waits_logs_keep_a_traceback_and_stop_ends_even_a_waiting_node(lab, monkeypatch):
    monkeypatch.setenv("RDZV_HOME", str(lab.home))
    lab.serve()
    coordinator, job, pc = rdzv.Coordinator(lab.endpoint), Job(steps=9999), lab.machine("pc")
    node = job.start(pc, pace=0.2, flags=["--rdzv_id=crash"], nnodes=1)
    plain = pc.torchrun("--no-python", "sleep", "600", flags=["--rdzv_id=plain"], nnodes=1)
    lonely = pc.torchrun("--no-python", "true", flags=["--rdzv_id=lonely"], nnodes=2)
    trains(pc)
    watcher = lab.mac.rdzv("status", "--watch")
    watcher.expect(r"(?s)lonely: waiting.*Waiting for more nodes: 1 of 2")
    watcher.ctrl_c()
    assert "Traceback" not in watcher.wait("any")
    arm(pc, "raise")
    node.wait("failure")
    assert re.search(
        r"(?s)Traceback.*in in_user_code.*KeyError: 'a bug in the task'", "\n".join(coordinator.logs("crash"))
    )
    job.start(pc, "optimizer.lrr=1", flags=["--rdzv_id=typo"], nnodes=1).wait("failure")
    assert "Did you mean optimizer.lr?" in "".join(coordinator.logs("typo"))
    for name, process in {"plain": plain, "lonely": lonely}.items():
        coordinator.stop(name)
        assert "Stopped from the coordinator" in process.wait(0)
    with pytest.raises(rdzv.RdzvError, match="No run called crash is live"):
        coordinator.stop("crash")


def test_a_nodes_logs_are_those_of_its_workers_and_of_no_other_machine(lab, monkeypatch):
    monkeypatch.setenv("RDZV_HOME", str(lab.home))
    lab.serve()
    (logs := lab.mac.folder / "outputs/runs/it/logs").mkdir(parents=True)
    for worker in ("pc", "pc-2", "Attic-0", "Attic-1"):
        (logs / f"worker-{worker}.log").write_text("2026-01-01 12:00:00 Hello\n")
    for node, expected in {"pc": ["pc"], "PC-2": ["pc-2"], "attic": ["Attic-0", "Attic-1"]}.items():
        assert [entry.split()[2] for entry in rdzv.Coordinator(lab.endpoint).logs("it", node)] == expected


@pytest.mark.slow
def test_a_sweep_gives_a_run_for_each_job_outlives_a_divergence_and_takes_a_late_node(lab):
    port = free_port()
    lab.serve(f"--tensorboard-port={port}", tensorboard=True)
    job, a, b = Job(steps=200, eval_every=100), lab.machine("a"), lab.machine("b")
    sweep, named = ["--multirun", "optimizer.lr=0.001,1e300,0.003"], {"flags": ["--rdzv_id=grid"]}
    arm(a, "dawdle in grid,optimizer.lr=0.003")
    first = job.start(a, *sweep, **named)
    first.expect("TRAP dawdle")
    second = job.start(b, *sweep, **named)
    trains(b, workers=2)
    full_speed(a)
    assert first.wait("failure").count("has failed") == 1
    assert "has already finished" in second.wait()
    check(lab.mac.run_folder("grid,optimizer.lr=0.003"), job)
    assert len(curves(lab.mac.run_folder("grid,optimizer.lr=0.001"))["train/loss"]) == 200

    assert lab.mac.rdzv("logs", "grid").wait().count("has finished") >= 2

    def learning_rates():
        request = {"experimentName": "", "sliceSize": 9, "allowedStatuses": ["STATUS_UNKNOWN"]}
        reply = urllib3.request("POST", f"http://127.0.0.1:{port}/data/plugin/hparams/session_groups", json=request)
        groups = reply.json().get("sessionGroups", []) if reply.status == 200 else []
        return {group["hparams"]["optimizer.lr"] for group in groups if group["metricValues"]}

    until(lambda: {0.001, 0.003} <= learning_rates(), "TensorBoard's HParams")


@pytest.mark.slow
def test_the_notebook_starts_a_coordinator_and_plots_a_run(lab):
    (folder := lab.mac.folder / "examples").mkdir()
    text = (ROOT / "examples/coordinator.ipynb").read_text().replace("2379", str(lab.port))
    (folder / "in.ipynb").write_text(text)
    own = dict.fromkeys(("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"), lab.folder / "jupyter")
    notebook = lab.mac.start(BIN / "jupyter-execute", "--output=out", folder / "in.ipynb", env=own)
    Job().start(lab.machine("pc"), flags=["--rdzv_id=from-notebook"], nnodes=1).wait()
    notebook.wait()
    outputs = [each for cell in nbformat.read(folder / "out.ipynb", 4).cells for each in cell.get("outputs", [])]
    assert [each for each in outputs if "image/png" in each.get("data", {})]
    assert "finished, at step 30" in str(outputs)
    assert lab.token not in str(outputs)
    until(lambda: not lab.survivors(), "the coordinator to end")


@pytest.mark.slow
def test_workers_wait_for_a_store_that_is_in_no_group(lan):
    def start():
        sizes = [{"RANK": rank, "WORLD_SIZE": 2} for rank in range(2)]
        return [
            lan.machine(f"pc{each['RANK']}").python(ROOT / "examples/store_worker.py", lan.mac.address, env=each)
            for each in sizes
        ]

    workers = start()
    workers[0].expect("No store at 10.77.0.1:12355 yet")
    lan.mac.python(ROOT / "examples/store_host.py").expect("The store is at 10.77.0.1:12355")
    assert ["the sum is 3" in worker.wait() for worker in workers] == [True, True]
    assert ["the sum is 3" in worker.wait() for worker in start()] == [True, True]


HOSTS = "# Zoë's PCs\n\nme@den  # the big one\nattic folder=\"C:\\Users\\Zoë O'Hara\\rdzv\" workers=2\tport=2222\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_hosts_file_and_yaml_read_the_same_however_they_were_saved(tmp_path, train_here, capsys, encoding, newline):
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


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for nvidia-smi is a shell script")
def test_status_shows_each_card_and_names_stay_text(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho '2048 MiB, 8192 MiB, 71, NVIDIA GeForce RTX 2080'\necho '[N/A], [N/A], [N/A], Old'"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("COLUMNS", "150")
    machine_status._gpus.cache_clear()
    machine = machine_status.read_machine(
        SimpleNamespace(name="[red]\x1b", address="10.0.0.2", place=SimpleNamespace(system="Windows"))
    )
    nodes = [NodeReport(node=id_, rdzv_id="none", machine=machine, waiting="") for id_ in "12"]
    worker = WorkerReport(
        node="1",
        run="text-1",
        step=40,
        steps=100,
        loss=1.5,
        seconds_per_step=2,
        share=1,
        samples_per_second=64,
        is_in_group=True,
        waiting="",
    )
    stored = [
        StoredRun(name=name, checkpoint=30, steps=steps, validation=None, size_bytes=0)
        for name, steps in [("old", 30), ("text-1", 100)]
    ]
    Console().print(status_view(describe(nodes, [worker], stored)))
    output = capsys.readouterr().out
    assert "text-1: training, step 40/100, loss 1.5000, 0:02:00 left, safe at step 30 (10 steps behind)" in output
    assert re.search(
        r"(?s)\[red\]\\x1b +Windows +RTX 2080, 2.0/8 GB, 71 C .*100% +64.*Old.*starting.*old +finished", output
    )
