"""Watching and steering runs from the Mac."""

import re
from types import SimpleNamespace

import nbformat
import pynvml
import pytest
import urllib3
from rich.console import Console

import rdzv
from rdzv.base.paths import RunFolder
from rdzv.formats.hub_messages import StoredRun
from rdzv.formats.metrics import Batch
from rdzv.formats.recorder import Recorder
from rdzv.membership.status import NodeReport, WorkerReport
from rdzv.tools.control.status import describe
from rdzv.tools.control.tables import status_view
from rdzv.torchrun import machine_status
from tests.harness.commands import typed
from tests.harness.lab import BIN, MAIN, ROOT, free_port
from tests.harness.processes import until
from tests.in_process.trainers import case
from tests.workload.chatty import Chatty
from tests.workload.checker import check, curves
from tests.workload.job import Job, arm, full_speed, trains

pytest_plugins = ["tests.harness.serving"]


@pytest.mark.slow
def test_status_says_who_waits_logs_keep_a_traceback_and_stop_ends_even_a_waiting_node(lab, serve_here):
    serve_here()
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
    (crashed,) = coordinator.status("crash")
    assert (crashed.state, crashed.cause) == ("crashed", "KeyError: 'a bug in the task'")
    job.start(pc, "optimizer.lrr=1", flags=["--rdzv_id=typo"], nnodes=1).wait("failure")
    assert "Did you mean optimizer.lr?" in "".join(coordinator.logs("typo"))
    for name, process in {"plain": plain, "lonely": lonely}.items():
        coordinator.stop(name)
        assert "Stopped from the coordinator" in process.wait(0)
    assert {run.name: run.state for run in coordinator.status()} == {"crash": "crashed", "typo": "crashed"}
    assert re.search(r"typo crashed on \S+ There is no setting", typed("status", f"--endpoint={lab.endpoint}"))
    with pytest.raises(rdzv.RdzvError, match="No run called crash is live"):
        coordinator.stop("crash")


@pytest.mark.slow
def test_prints_are_logged_once_even_before_a_kill_and_a_resume_undoes_the_crash(lab, serve_here):
    serve_here()
    coordinator, pc = rdzv.Coordinator(lab.endpoint), lab.machine("pc")
    script = [MAIN, *case(Chatty), "run=it", "trainer.steps=99999"]
    (pc.folder / "kill").touch()
    pc.torchrun(*script, nnodes=1, flags=["--nproc_per_node=2"], env={"PYTHONHASHSEED": None}).wait("failure")
    (run,) = coordinator.status()
    assert (run.name, run.state) == ("it", "crashed")
    assert re.fullmatch(r"Worker \d was killed by SIGKILL", run.cause)
    log = "\n".join(coordinator.logs("it", run.crashed_on))
    (first, first_hash), (second, second_hash) = sorted(re.findall(r"/(\d) +Building the task, hash (\S+)", log))
    assert (first, second, first_hash) == ("0", "1", second_hash)
    assert re.search(r"/\d +Last words", log)

    (pc.folder / "kill").unlink()
    node = pc.torchrun(*script, "trainer.loader_workers=1", nnodes=1)
    node.expect("In a loader")
    node.expect("step 1/")
    with pytest.raises(rdzv.RdzvError, match=f"no log of a node called attic. It has: {run.crashed_on}, "):
        list(coordinator.logs("it", "attic", follow=True))
    node.ctrl_c()
    node.wait("any")
    assert [(run.state, run.cause) for run in coordinator.status()] == [("stopped", None)]
    lines = [
        text for _, _, name, text in (each.split(maxsplit=3) for each in coordinator.logs("it")) if "/" not in name
    ]
    assert [lines.count(each) for each in ("Said while building", "Said in a step", "100%")] == [1, 1, 1]
    assert "In a loader" in lines


def test_a_nodes_logs_are_those_of_its_workers_and_of_no_other_machine(lab, serve_here):
    serve_here()
    (logs := lab.mac.folder / "outputs/runs/it/logs").mkdir(parents=True)
    for worker in ("pc", "pc-2", "Attic-0", "Attic-1"):
        (logs / f"worker-{worker}.log").write_text("2026-01-01 12:00:00 Hello\n")
    recorder = Recorder(RunFolder(lab.mac.folder / "outputs", "it"))
    for worker in ("pc/0", "pc/1", "pc/2", "pc-0", "pc-2/0"):
        recorder.add(Batch(worker=worker, recipe="0", lines=["2026-01-01 12:00:00 Hello"]))
    cases = {"pc": ["pc", "pc/0", "pc/1", "pc/2"], "pc/2": ["pc/2"], "PC-2": ["pc-2", "pc-2/0"]}
    for node, expected in {**cases, "attic": ["Attic-0", "Attic-1"]}.items():  # the last as version 0.1.0 stored it
        assert [entry.split()[2] for entry in rdzv.Coordinator(lab.endpoint).logs("it", node)] == expected


@pytest.mark.slow
def test_a_sweep_gives_a_run_for_each_job_outlives_a_divergence_and_takes_a_late_node(lab, serve_here):
    port = free_port()
    serve_here(tensorboard=True, tensorboard_port=port)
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

    runs = rdzv.Coordinator(lab.endpoint).status("grid")
    assert [run.state for run in runs] == ["finished", "finished", "crashed"]
    assert "turned" in runs[-1].cause
    assert typed("logs", "grid", f"--endpoint={lab.endpoint}").count("has finished") >= 2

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


@pytest.fixture
def nvml(monkeypatch):
    """A driver with a GPU that answers, one that answers nothing, and one that this process may not use."""

    def answer(value):
        def ask(handle, *_, **__):
            if handle != "RTX 2080":
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return value

        return ask

    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return "Old" if index else "RTX 2080"

    calls = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetName": answer("NVIDIA GeForce RTX 2080"),
        "nvmlDeviceGetMemoryInfo": answer(pynvml.c_nvmlMemory_v2_t(used=2 << 30, total=8 << 30)),
        "nvmlDeviceGetTemperature": answer(71),
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    machine_status._gpu_handles.cache_clear()
    yield
    machine_status._gpu_handles.cache_clear()


def test_status_shows_each_gpu_and_names_stay_text(nvml, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "150")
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
        r"(?s)\[red\]\\x1b +Windows +RTX 2080, 2.0/8 GB, 71 C .*100% +64\s+GPU.*starting.*old +finished", output
    )
