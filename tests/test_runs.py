"""train/main.py on several nodes: the result, who may join, and resuming."""

import runpy
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.harness.lab import BIN, ROOT, WORKLOAD
from tests.harness.processes import until
from tests.workload.checker import check, check_weights, curves, newest
from tests.workload.job import Job, arm, commits, full_speed, trains
from tests.workload.toy import Model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("workers", "job", "loader_workers"),
    [([1, 1], Job(), 1), ([1, 2], Job(global_batch=7, micro_batch=4), 0)],
    ids=["two with loader processes", "three on two nodes, with fewer micro-batches"],
)
def test_the_result_is_that_of_a_plain_loop(lab, workers, job, loader_workers):
    lab.serve()
    loaders = f"trainer.loader_workers={loader_workers}"
    nodes = [
        job.start(lab.machine(f"pc{n}"), loaders, nnodes=len(workers), flags=[f"--nproc_per_node={count}"])
        for n, count in enumerate(workers)
    ]
    for node in nodes:
        assert node.wait().count("has finished") == 1
    assert commits(lab.machine("pc0"))[-1].workers == sum(workers)
    check(lab.mac.run_folder(), job)
    check_weights(lab.machine("pc0").run_folder(), job)
    found = curves(lab.mac.run_folder())
    assert found["cluster/nodes"][-1] == (job.steps, len(workers))
    assert [lr for _, lr in found["train/lr"]] == pytest.approx([0.003 * job.factor(s + 1) for s in range(job.steps)])
    assert found["train/samples_per_second"][-1][1] > 0
    assert "global_batch" in found["config"][0][1]
    assert "has finished" in "".join(path.read_text() for path in (lab.mac.run_folder() / "logs").iterdir())


def test_a_run_resumes_on_empty_pcs_finishes_extends_and_is_exported(lan):
    lan.serve()
    job = Job(steps=150, schedule="constant", global_batch=8)
    options = {"nnodes": 2, "flags": ["--rdzv_id=mine"]}
    nodes = [job.start(lan.machine(name), "checkpoint.every_seconds=1", pace=0.2, **options) for name in "ab"]
    until(lambda: list(lan.mac.folder.glob("outputs/runs/mine/checkpoints/step-*")), "a checkpoint on the Mac")
    trains(lan.machine("a"))
    for process in [*nodes, lan.coordinator]:
        process.kill()

    lan.serve()
    outputs = [node.wait() for node in [job.start(lan.machine(name), **options) for name in "cd"]]
    assert "with the checkpoint on the coordinator" in "".join(outputs)
    assert commits(lan.machine("c"))[0].step > 1
    run = lan.mac.run_folder("mine")
    check(run, job)

    options["nnodes"] = 1
    assert "has already finished" in job.start(lan.machine("a"), **options).wait()

    before = {path: path.read_bytes() for path in (run / "checkpoints").rglob("*.*")}
    other = job.start(lan.machine("e"), "optimizer.lr=0.5", **options)
    assert "optimizer.lr: 0.5 here, 0.003 there" in other.wait("failure")
    assert {path: path.read_bytes() for path in (run / "checkpoints").rglob("*.*")} == before

    longer = job.but(steps=175)
    longer.start(lan.machine("c"), **options).wait()
    check(run, longer)

    lan.mac.start(BIN / "rdzv", "export", "mine", "weights.safetensors").wait()
    model = Model(0, False, 5).double()
    model.load_state_dict(load_file(lan.mac.folder / "weights.safetensors"))
    torch.testing.assert_close(model.state_dict(), longer.plain_result().weights, rtol=0, atol=1e-9)


def test_a_node_that_differs_is_turned_away_and_one_checked_out_on_windows_is_not(lab):
    def checkout(name, change):
        machine = lab.machine(name)
        shutil.copytree(WORKLOAD, machine.folder / "tests/workload", ignore=shutil.ignore_patterns("__pycache__"))
        (machine.folder / "tests/__init__.py").touch()
        path = machine.folder / "tests/workload/toy.py"
        path.write_bytes(change(path.read_bytes()))
        return machine

    lab.serve()
    job, a = Job(steps=150, global_batch=8), lab.machine("a")
    first = job.start(a, pace=1)
    trains(a)
    strangers = {
        "optimizer.lr: 0.1 here, 0.003 there": job.start(
            lab.machine("lr"), "optimizer.lr=0.1", flags=["--max-restarts=3"]
        ),
        "code of tests.workload.toy differs": job.start(checkout("code", lambda b: b.replace(b"tanh", b"relu"))),
        "the script: all_gather here, main there": lab.machine("other").torchrun(ROOT / "examples/all_gather.py"),
    }
    for difference, node in strangers.items():
        output = node.wait("failure")
        assert output.count(difference) == 1
        assert "Traceback" not in output

    windows = checkout("windows", lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))
    local = ["trainer.device=cpu", "trainer.loader_workers=0", "output_dir=elsewhere", "checkpoint.keep=1"]
    second = job.start(windows, *local)
    trains(windows, workers=2)
    full_speed(a)
    first.wait()
    second.wait()
    assert len({commit.pid for commit in commits(a)}) == 1
    check(lab.mac.run_folder(), job)


def test_runs_share_a_coordinator(lab):
    lab.serve()
    jobs = {"one": Job(steps=75), "two": Job(steps=75, dropout=0)}
    nodes = [job.start(lab.machine(name), pace=1, flags=[f"--rdzv_id={name}"]) for name, job in jobs.items()]
    for name in jobs:
        trains(lab.machine(name), workers=1)
    full_speed(*map(lab.machine, jobs))
    for node, (name, job) in zip(nodes, jobs.items(), strict=True):
        node.wait()
        check(lab.mac.run_folder(name), job)


def test_without_a_hub_two_nodes_keep_one_run_in_their_shared_folder(lab):
    lab.etcd_by_hand()
    job, pc = Job(), lab.machine("pc")
    for node in [job.start(pc, "checkpoint.every_seconds=0", nnodes=2) for _ in range(2)]:
        assert node.wait().count("No hub") == 1
    check(pc.run_folder(), job)
    assert "has finished on the other nodes" in job.start(lab.machine("late"), nnodes=2).wait()


def test_a_mistake_is_told_once_on_every_node_and_not_retried(lab):
    lab.serve()
    flags = ["--max-restarts=3", "--nproc_per_node=2"]
    for node in [Job().start(lab.machine(name), "trainer.stpes=3", nnodes=2, flags=flags) for name in "ab"]:
        output = node.wait("failure")
        assert output.count("Did you mean trainer.steps?") == 1
        assert "Traceback" not in output
        assert "Restarting" not in output


def test_a_bug_in_the_task_shows_its_traceback_once_and_loses_no_step(lab):
    lab.serve()
    job, pc = Job(steps=600), lab.machine("pc")
    node = job.start(pc, pace=0.1, flags=["--max-restarts=1"])
    trains(pc)
    arm(pc, "raise")
    output = node.wait("failure")
    assert output.count("Traceback") == output.count("KeyError: 'a bug in the task'") == 1
    assert "failed again in the same way" in output
    assert newest(lab.mac.run_folder())[0].position.step == commits(pc)[-1].step


def test_the_example_of_a_users_own_loop_gives_one_result_alone_and_on_two_nodes(lab, monkeypatch, capsys):
    lab.serve()
    script = ROOT / "examples" / "own_loop.py"
    nodes = [lab.machine(name).torchrun(script, nnodes=2) for name in "ab"]
    monkeypatch.chdir(lab.machine("alone").folder)
    runpy.run_path(str(script))
    outputs = [*(node.wait() for node in nodes), capsys.readouterr().out]
    errors = [float(output.rpartition("Mean squared error:")[2].split()[0]) for output in outputs]
    assert errors[0] == errors[1] == pytest.approx(errors[2], abs=2e-3)
    assert errors[0] < 0.1
