"""Windows' own Python and torch, under Wine, with `rdzv serve` on Linux."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.harness.lab import BIN, MAIN, ROOT, TREES, WORKLOAD
from tests.harness.processes import until
from tests.harness.ssh import ODD, copy_project
from tests.harness.wine import WINE, WindowsPC, Wine
from tests.workload.checker import check, curves
from tests.workload.job import Job, arm, commits, full_speed, trains
from tests.workload.prose import ProseJob, check_alike, start_with_controls
from tests.workload.run import saved_step
from tests.workload.tables import write_homes

pytestmark = [pytest.mark.slow, pytest.mark.wine, pytest.mark.timeout(2400)]  # with Wine's set-up

JOB = Job(portable=True)
NOISE = r"Traceback|libuv|Unicode\w*Error|SIGHUP|SIGQUIT|Warning|\[[WE]\d{3,4} |^[WE]\d{4} |NOTE:"


@pytest.fixture(scope="module")
def wine():
    wine = Wine()
    yield wine
    wine.close()


@pytest.fixture
def windows(lab, wine):
    return lambda name: WindowsPC(lab, f"{name} Zoë 日本", wine)  # cp1252 lacks the last two


def clean(output):
    assert not re.search(NOISE, output, re.MULTILINE), output
    return output


def test_two_nodes_train_one_is_killed_and_a_replacement_heals(lab, windows):
    lab.serve()
    job, (a, b, c) = JOB.but(steps=200, eval_every=100), map(windows, "abc")
    first, second = (job.start(pc, pace=1) for pc in (a, b))
    trains(a, workers=2)
    arm(b, "hold the GIL for 4")
    second.expect("TRAP hold")
    trains(a, workers=2)
    assert "Regrouping" not in first.output
    second.kill()
    trains(a, workers=1)
    third = job.start(c)
    trains(c, workers=2)
    first.ctrl_c()
    assert "The others go on" in clean(first.wait("failure"))
    full_speed(a)
    assert "Caught up with the others" in clean(third.wait())
    assert len({commit.pid for commit in commits(a)}) == 1
    check(lab.mac.run_folder(), job)


def test_a_trainer_script_goes_on_when_its_linux_peer_is_killed(lab, windows, wine):
    lab.serve()
    script = ROOT / "examples/hf_trainer.py", "--max_steps=1000000", "--logging_steps=1", "--eval_steps=5"
    script += "--disable_tqdm=true", "--save_strategy=no"
    peer = lab.machine("linux").torchrun(*script, nnodes=2)  # its minimum holds while it is there
    peer.expect("Waiting for more nodes")
    pc = windows("a").torchrun(*script, env={"PYTHONPATH": wine.with_transformers()})
    pc.expect(r"(?s)Training with 2 workers.*'eval_accuracy'")
    peer.kill()
    pc.expect(r"(?s)Training with 1 worker.*'eval_accuracy'")
    pc.ctrl_c()
    assert "The same command resumes it" in pc.wait("failure") and "Traceback" not in pc.output
    steps, losses = zip(*curves(lab.mac.run_folder())["train/loss"], strict=True)
    assert steps == tuple(range(1, saved_step(lab.mac) + 1)) and losses[-1] < losses[0]


def test_a_pipeline_loses_a_node_and_goes_on_from_its_checkpoint(lab, windows, train_here):
    lab.serve()
    job, (a, b) = ProseJob(lab.folder, steps=4), map(windows, "ab")
    train_here(*job.overrides(), f"output_dir={lab.mac.folder}/outputs")  # Windows would draw other first weights
    job = job.but(parallel="pipeline", steps=100_000)
    first, second = (job.start(pc, "checkpoint.every_seconds=1", pace=1) for pc in (a, b))
    joined = trains(a, workers=2)
    until(lambda: saved_step(lab.mac) >= joined.step, "a checkpoint of two parts")
    second.kill()
    trains(a, workers=1)
    first.ctrl_c()
    clean(first.wait("failure"))
    job = job.but(parallel="data", steps=saved_step(lab.mac) + 1)
    for folder in (lab.mac.folder, "."):
        train_here(*job.overrides(), f"output_dir={folder}/outputs")
    check_alike(lab.mac.run_folder(), Path("outputs/runs/it"))


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_trees_grow_on_two_nodes_and_go_on_without_one(lab, windows, library):
    lab.serve()
    a, b = map(windows, "ab")
    settings = [f"trees={library}", "data.path=homes.csv", "data.target=price", "checkpoint.every_seconds=1"]
    for pc in (a, b):
        write_homes(pc.folder / "homes.csv")
    first, second = (start_with_controls(pc, TREES, *settings, "trainer.steps=100", pace=1) for pc in (a, b))
    joined = trains(a, workers=2)
    until(lambda: saved_step(lab.mac) >= joined.step, "a checkpoint of two workers")
    second.kill()
    full_speed(a)
    assert "stand by" not in clean(first.wait())
    losses = dict(curves(lab.mac.run_folder())["val/loss"])
    assert list(losses) == list(range(1, 101))
    assert losses[100] < losses[1] / 100


def test_plain_scripts(lab, windows):
    lab.serve()
    gather = ROOT / "examples/all_gather.py"
    nodes = [windows(f"{rank}").torchrun(gather, nnodes=2, flags=[f"--node_rank={rank}"]) for rank in range(2)]
    for rank, node in enumerate(nodes):
        assert f"[rank {rank}] gathered=[0, 1]" in clean(node.wait())
    pc = windows("pc")
    node = pc.start(pc.launcher, "--standalone", "--nproc_per_node=2", WORKLOAD / "collectives.py", "auto")
    # Here the agent runs torch's own handler, which warns of IPv6, and on a busy machine of its late heartbeats.
    output = re.sub(r".*The client socket has failed to connect.*", "", node.wait(), count=1)
    output = re.sub(r".*dynamic_rendezvous\.py.*keep-alive heartbeat.*", "", output)
    assert clean(output).count("All operations work") == 2


def test_two_workers_on_a_node_restart_when_one_crashes(lab, windows):
    lab.serve()
    job, pc = JOB.but(steps=100), windows("pc")
    node = job.start(pc, pace=1, flags=["--nproc_per_node=2", "--max-restarts=1"])
    trains(pc, workers=2)
    arm(pc, "reduction")
    node.expect("Restarting this node's workers")
    trains(pc, workers=2)
    full_speed(pc)
    clean(node.wait())
    check(lab.mac.run_folder(), job)


def test_alone_with_loader_processes_and_a_checkpoint_goes_from_linux_and_back(lab, windows):
    job, linux, pc = JOB.but(schedule="constant", eval_every=10), lab.machine("linux"), windows("pc")
    linux.python(MAIN, *job.but(steps=10).overrides()).wait()
    shutil.move(linux.folder / "outputs", pc.folder)
    output = pc.python(MAIN, *job.but(steps=20).overrides(), "trainer.loader_workers=1").wait()
    assert "Resuming from step 10," in clean(output)
    shutil.move(pc.folder / "outputs", linux.folder)
    assert "Resuming from step 20," in clean(linux.python(MAIN, *job.overrides()).wait())
    check(linux.run_folder(), job)


def test_the_installer_proves_gloo_and_refuses_a_path_that_is_too_long(windows, wine):
    pc = windows("pc")
    assert "works on the CPU, and Gloo starts" in clean(pc.python("-m", "rdzv.tools.doctor.trial").wait())
    wine.copy_project(deep := pc.folder / ("deep" * 20))
    output = pc.start(wine.system / "python.exe", deep / "scripts/install.py").wait("failure")
    assert re.search(r"is \d+ characters too long", clean(output))
    assert not (deep / ".venv").exists()


def test_torchrun_asks_windows_to_stay_awake(windows):
    """Windows answers with what the thread had asked for before."""
    code = (
        "import ctypes, sys; from torch.distributed.run import main\n"
        "main(['--standalone', '--no-python', sys.executable, '-c', 'pass'])\n"
        "print('state', ctypes.windll.kernel32.SetThreadExecutionState(0) & 0xFFFFFFFF)"
    )
    assert f"state {0x80000001}" in windows("pc").python("-c", code).wait()


def test_a_windows_pc_pairs_and_trains_with_a_linux_one_through_the_relay(lan, wine):
    lan.serve()
    job, linux, pc = JOB.but(steps=150, eval_every=75), lan.machine("linux"), WindowsPC(lan, "windows", wine)
    own = {"RDZV_HOME": f"Z:{pc.folder}/home"}
    assert "is not paired" in clean(pc.rdzv("pair", env=own).wait(1))
    nodes = [job.start(pc, nnodes=2, pace=1, env=own | {"RDZV_TOKEN": lan.token}), job.start(linux, nnodes=2)]
    trains(pc, workers=2)
    report = pc.rdzv("doctor", env=own).wait()
    assert re.search(r"linux runs Linux and \S+ runs Windows, which Gloo cannot join", clean(report))
    assert "all 2 PCs reach each other" in report
    full_speed(pc)
    for node in nodes:
        # A node whose script is slow to open its Replica takes it for an ordinary one, and rightly warns.
        output = re.sub(r"Warning: .* which Gloo cannot join\. An ordinary DDP script would hang.*", "", node.wait())
        assert clean(output).count("Using the relay") == 1
    check(lan.mac.run_folder(), job)


def test_workers_meet_at_a_store_on_linux(lab, windows):
    lab.mac.python(ROOT / "examples/store_host.py", lab.port)
    script = ROOT / "examples/store_worker.py"
    for worker in [
        windows(f"{rank}").python(script, lab.endpoint, env={"RANK": rank, "WORLD_SIZE": 2}) for rank in range(2)
    ]:
        assert "the sum is 3" in worker.wait()


def test_a_launch_starts_a_node_that_outlives_it_with_its_arguments_unchanged(lab, windows, wine):
    """Wine has no sshd, so `ssh` hands its command straight to Windows' Python, which is only there as `py`."""
    lab.serve()
    pc, mac = windows("pc"), lab.mac.folder
    copy_project(mac)
    (mac / "scripts/install.py").write_text("")
    (mac / "echo.py").write_text(
        "import json, os, sys, time\nprint(json.dumps(sys.argv[1:]), flush=True)\n"
        "open('state', 'w').write('training'); os.replace('state', 'outputs/node.state')\n"
        "while not os.path.exists('stop'): time.sleep(0.1)"
    )
    (pc.folder / ".venv").mkdir()
    for name in ("Scripts", "Lib", "pyvenv.cfg"):
        (pc.folder / ".venv" / name).symlink_to(wine.project / ".venv" / name)
    (mac / "hosts.txt").write_text(f'pc folder="Z:{pc.folder}"')
    (ssh := lab.folder / "ssh").write_text(
        f'#!/bin/bash\n[ "${{@: -1}}" = "py -" ] && cat | {" ".join(WINE)} {wine.system}/python.exe - 2>&1 | cat\n'
    )
    ssh.chmod(0o755)
    env = wine.environment | {"PATH": f"{lab.folder}:{os.environ['PATH']}"}
    flags = [f"--endpoint={lab.endpoint}", "--nnodes=1", "--script=echo.py"]
    assert "1 of 1 PC started" in clean(lab.mac.start(BIN / "rdzv", "launch", *flags, *ODD, env=env).wait())
    log, job = pc.folder / "outputs/node.log", pc.folder / "outputs/launch.json"
    until(lambda: json.dumps(ODD) in log.read_text(), log.read_text)
    assert job.exists()
    (pc.folder / "stop").touch()
    until(lambda: not job.exists(), "the node to end with 0")
