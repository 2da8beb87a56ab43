"""GPUs, without one: tests/workload/fake_gpu.py stands in. tests/test_cuda.py has the same on a real one."""

import copy
import os
import platform
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import rdzv
from rdzv import RdzvError, torch_private
from rdzv.group import transports
from rdzv.group.nccl import NcclGroup
from rdzv.group.transports import Offer, why_not_nccl
from rdzv.tools.ssh import job as launched
from rdzv.worker.checkpoints.state import State
from tests.harness.lab import MAIN, ROOT, WORKLOAD
from tests.in_process.trainers import case, make_trainer
from tests.workload.checker import check, curves, newest
from tests.workload.job import Job, arm, commits, full_speed, trains
from tests.workload.prose import ProseJob, check_alike
from tests.workload.toy import Toy
from train.hardware import devices
from train.parallel import capacity
from train.preparation.warm_up import warm_up

FAKE_GPU = WORKLOAD / "fake_gpu.py"
JOB = Job(steps=100, eval_every=50, dropout=0)  # masks differ between kinds of device


def start(machine, device, **options):
    (machine.folder / "pace").write_text("1")
    overrides = *JOB.overrides(), f"trainer.device={device}", "trainer.loader_workers=0"
    return machine.torchrun(FAKE_GPU, MAIN, *overrides, **options)


@pytest.mark.slow
def test_gpus_and_cpus_train_together_with_all_that_travels_staged_and_nccl_when_all_have_it(lab):
    lab.serve()
    a, b, cpu = machines = [lab.machine(name) for name in ("a", "b", "cpu")]
    for machine in (a, b):
        (machine.folder / "nccl").touch()
    first, second = (start(machine, "fakegpu") for machine in (a, b))
    trains(a, workers=2)
    first.expect("Using NCCL, as every worker has it and a GPU of its own")
    third = start(cpu, "cpu")
    trains(cpu, workers=3)
    first.expect("Using Gloo, as .* trains on its CPU")
    assert int(first.expect(r"NCCL aborted after (\d+) sums")[1]) > 2

    third.ctrl_c()
    first.expect("Using NCCL", times=2)
    trains(a, workers=2)
    second.kill()
    first.expect("NCCL aborted", times=2)
    (b.folder / "nccl").write_text("broken")
    second = start(b, "fakegpu")
    first.expect("Using Gloo, as .* could not start NCCL .unhandled system error")
    trains(b, workers=2)
    full_speed(*machines)
    for node in (first, second):
        assert "READ" not in node.wait()
    check(lab.mac.run_folder(), JOB)


@pytest.mark.slow
def test_a_model_is_sharded_among_gpus_over_nccl_and_between_a_gpu_and_a_cpu(lab, train_here):
    pc, job = lab.machine("pc"), ProseJob(lab.folder, steps=10)
    (pc.folder / "nccl").touch()
    torchrun = pc.launcher, "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"
    overrides = *job.overrides(), "trainer.loader_workers=0", "trainer.eval_every=2"
    output = pc.start(*torchrun, FAKE_GPU, WORKLOAD / "legs.py", *overrides).wait()
    assert re.findall(r"Using (\w+)", output) == ["NCCL"] * 3 + ["Gloo"] * 2
    assert re.findall(r"Resuming from step (\d+)", output) == ["2", "4", "6", "8"]
    train_here(*job.overrides(), "trainer.eval_every=2")
    check_alike(pc.run_folder(), Path("outputs/runs/it"))


@pytest.mark.slow
def test_a_plain_script_has_every_operation_on_a_gpu_which_gloo_alone_refuses(lab):
    lab.serve()
    pc = lab.machine("pc")
    node = pc.torchrun(FAKE_GPU, WORKLOAD / "collectives.py", "fakegpu", nnodes=1, flags=["--nproc_per_node=2"])
    assert node.wait().count("All operations work on fakegpu") == 2
    assert node.count("Using Gloo, as .* trains on its FAKEGPU") == 1

    (pc.folder / "bare.py").write_text(
        "import rdzv.torch_private, torch, torch.distributed as dist\n"
        "gloo = rdzv.torch_private.gloo_group(dist.HashStore(), 0, 1, '127.0.0.1', dist.default_pg_timeout)\n"
        "gloo.allreduce([torch.ones(1, device='fakegpu')]).wait()"
    )
    assert "unsupported device" in pc.python(FAKE_GPU, "bare.py").wait("failure")


@pytest.mark.slow
def test_the_ddp_example_learns_without_a_launcher(lab):
    output = lab.machine("pc").python(ROOT / "examples/ddp.py").wait()
    assert float(output.rpartition("Mean squared error:")[2]) < 0.1


@pytest.mark.slow
def test_an_overflow_on_one_node_does_not_split_mixed_precisions_and_buffers_stay_equal(lab):
    lab.serve()
    job, common = Job(global_batch=24, micro_batch=6), ["task.batch_norm=true", "task.samples=96"]
    arm(lab.machine("fp16"), "overflow")
    names = ("fp16", "bf16")
    nodes = [job.start(lab.machine(name), *common, f"trainer.precision={name}", nnodes=2) for name in names]
    for node in nodes:
        assert "Warning" not in node.wait()
    assert "TRAP overflow" in nodes[0].output
    for name in names:
        assert [commit.step for commit in commits(lab.machine(name))][:3] == [1, 1, 2]
    first, second = (newest(lab.machine(name).run_folder())[1] for name in names)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["norm.num_batches_tracked"] >= job.steps
    losses = [loss for _, loss in curves(lab.mac.run_folder())["train/loss"]]
    assert sum(losses[-4:]) < 0.9 * sum(losses[:4])


@pytest.mark.slow
def test_a_forward_pass_that_outgrows_fp16_stops_only_that_node(lab):
    lab.serve()
    old, new = lab.machine("fp16"), lab.machine("fp32")
    nodes = [JOB.start(pc, f"trainer.precision={pc.name}", pace=1) for pc in (old, new)]
    trains(new, workers=2)
    arm(old, "outgrow")
    assert "try trainer.precision=fp32 here" in nodes[0].wait("failure")
    full_speed(new)
    assert "has finished" in nodes[1].wait()


def test_nccl_needs_a_gpu_of_its_own_for_every_worker():
    a, b = Offer(name="a", gpu="1"), Offer(name="b", gpu="2")
    assert why_not_nccl([a, b]) is None
    assert why_not_nccl([a, b, Offer(name="c", gpu="1")]) == "a and c share a GPU"
    assert why_not_nccl([a, Offer(name="pc", gpu="3", no_nccl="has no NCCL")]) == "pc has no NCCL"


def test_workers_with_different_versions_of_nccl_use_gloo(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)

    def offer(name, version):
        monkeypatch.setattr(transports, "_gpu_id", lambda _: name)
        monkeypatch.setattr(torch.cuda.nccl, "version", lambda: version)
        return transports.Transports(name, torch.device("cuda")).offer

    a, b, c = offer("a", (2, 29, 7)), offer("b", (2, 29, 7)), offer("c", (2, 29, 3))
    assert why_not_nccl([a, b]) is None
    assert why_not_nccl([a, b, c]) == "a has NCCL 2.29.7 and c has 2.29.3, which refuse each other"


def test_torch_hears_how_long_nccl_may_take_to_start_before_it_first_starts_it(monkeypatch):
    def refuse(*_):
        raise RuntimeError(f"timeout {os.environ.get('TORCH_NCCL_NONBLOCKING_TIMEOUT')}")

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch_private, "nccl_group", refuse)
    with pytest.raises(RuntimeError, match="timeout 60"):
        NcclGroup(SimpleNamespace(rank=0, nodes=["a", "b"], address=""), None, bool).connect(None, bool)


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("NVIDIA GeForce RTX 5070", (12, 0), "bf16"),
        ("NVIDIA GeForce RTX 3060", (8, 6), "bf16"),
        ("NVIDIA GeForce RTX 2080", (7, 5), "fp16"),
        ("Tesla T4", (7, 5), "fp16"),
        ("NVIDIA TITAN V", (7, 0), "fp16"),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), "fp32"),
        ("NVIDIA GeForce MX450", (7, 5), "fp32"),
        ("Quadro T1000", (7, 5), "fp32"),
        ("NVIDIA TITAN Xp", (6, 1), "fp32"),
        ("NVIDIA GeForce GTX 970", (5, 2), "fp32"),
    ],
)
def test_precision_follows_the_gpu(monkeypatch, name, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert devices.best_precision(torch.device("cuda")) == precision


@pytest.mark.parametrize(("device", "asked", "started"), [("mps", None, 2), ("cpu", None, 0), ("mps", 0, 0)])
def test_loader_processes_start_only_beside_a_gpu_unless_asked(monkeypatch, device, asked, started):
    monkeypatch.setattr(rdzv, "pick_device", torch.device)
    config = SimpleNamespace(device=device, precision="auto", loader_workers=asked, compile=False)
    assert devices.Hardware.choose(config).loader_workers == started


@pytest.fixture
def gpus(monkeypatch):
    """What torch's cu130 build says of a Linux PC with 8 GB GPUs, of which the desktop takes 1 GB."""
    pc, ones = SimpleNamespace(capabilities=[(8, 6)], fraction=1.0, release="6.8.0-generic", system="Linux"), torch.ones
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: len(pc.capabilities),
        "get_device_capability": lambda index: pc.capabilities[index],
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90a", "sm_100", "sm_120", "compute_120"],
        "set_device": lambda _: None,
        "mem_get_info": lambda _: (7e9, 8e9),
        "memory_reserved": lambda _: 0,
        "get_per_process_memory_fraction": lambda _: pc.fraction,
        "set_per_process_memory_fraction": lambda fraction, _: setattr(pc, "fraction", fraction),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(torch, "ones", lambda *size, device=None: ones(*size))
    monkeypatch.setattr(platform, "system", lambda: pc.system)
    monkeypatch.setattr(platform, "release", lambda: pc.release)
    return pc


def test_workers_take_only_the_gpus_that_torch_has_kernels_for(gpus, monkeypatch):
    gpus.capabilities = [(6, 1), (8, 9), (7, 0), (11, 0), (13, 0)]
    picked = []
    for rank in range(3):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        picked.append(rdzv.pick_device().index)
    assert picked == [1, 4, 1]


@pytest.mark.parametrize(("visible", "asked", "workers"), [(2, None, 1), (0, None, 1), (2, 3, 3), (4, None, 3)])
def test_a_launch_starts_a_worker_for_each_gpu_that_torch_can_use(gpus, monkeypatch, capsys, visible, asked, workers):
    def run_here(command, **_):
        exec(command[-1])
        return SimpleNamespace(stdout=capsys.readouterr().out, returncode=0)

    gpus.capabilities = [(6, 1), (12, 0), (8, 6), (7, 5)][:visible]
    monkeypatch.setattr(launched, "find_gpus", lambda: ["a GPU"] * max(visible, 2))
    monkeypatch.setattr(launched.subprocess, "run", run_here)
    job = launched.Job(endpoint="mac:2379", name=None, nnodes="1", script="a.py", arguments=[], workers=asked)
    assert f"--nproc_per_node={workers}" in job.command()


@pytest.mark.parametrize(
    ("system", "release", "workers", "users_fraction", "gigabytes"),
    [
        ("Linux", "6.8.0-generic", 1, 1.0, 8),
        ("Linux", "6.6.87.2-microsoft-standard-WSL2", 1, 1.0, 6.6),
        ("Windows", "11", 1, 1.0, 6.6),
        ("Windows", "11", 2, 1.0, 3.6),
        ("Windows", "11", 1, 0.95, 7.6),
    ],
)
def test_memory_is_capped_where_the_driver_would_spill(
    gpus, monkeypatch, system, release, workers, users_fraction, gigabytes
):
    gpus.system, gpus.release, gpus.fraction = system, release, users_fraction
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(workers))
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(capacity, "_speed", lambda _: 1)
    hardware = devices.Hardware(rdzv.pick_device(), "fp32", 0)
    assert 8 * gpus.fraction == pytest.approx(gigabytes, abs=0.01)
    assert capacity.measure_capacity(hardware, None).memory <= 8e9 * gpus.fraction


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="this torch gives no eager call to Triton")
def test_eager_calls_on_a_gpu_do_not_go_to_triton(gpus):
    torch.backends.python_native.triton.enable()
    rdzv.pick_device()
    assert not torch.backends.python_native.triton.enabled


def test_a_model_that_does_not_fit_is_explained(train_here):
    job = Job()
    with pytest.raises(RdzvError, match="A smaller batch cannot help"):
        train_here(*job.but(ballast=1 << 58).overrides())


@pytest.mark.slow
def test_compiling_changes_no_result(train_here):
    job = Job(steps=8, global_batch=101, micro_batch=101)  # one shape, so it compiles once
    output = train_here(*job.overrides(), "trainer.compile=true", "run=it")
    assert (", compiled" in output) == bool(shutil.which("g++") or shutil.which("clang++"))
    check(Path("outputs/runs/it"), job)


def test_a_warm_up_leaves_no_trace():
    trainer, ran = make_trainer([*case(Toy), "+task.batch_norm=true"]), []
    model, trainer.setup.hardware = trainer.strategy.whole_model, replace(trainer.hardware, compiles=True)
    before = copy.deepcopy(model.state_dict())
    model.register_forward_hook(lambda module, *_: ran.append(module.training))
    warm_up(trainer.setup, trainer.strategy)
    assert ran == [True, True, False]  # the first tries a lone sample on BatchNorm
    assert all(each.grad is None for each in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_fused_optimizer_is_the_machines_choice_and_no_part_of_the_state():
    model = torch.nn.Linear(2, 2)
    fused, looped = (torch.optim.AdamW(model.parameters(), fused=choice) for choice in (True, False))
    model(torch.ones(2)).sum().backward()
    fused.step()
    theirs, ours = (State({"model": model, "optimizer": optimizer}) for optimizer in (fused, looped))
    ours.restore(theirs.capture())
    assert looped.param_groups[0]["fused"] is False
    assert ours.capture().fingerprint() == theirs.capture().fingerprint()


def test_a_fused_optimizer_resumes_rightly_on_channels_last_weights():
    def train(resume):
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        state = State({"model": model, "optimizer": optimizer})
        for _ in range(3):
            model(torch.randn(1, 3, 2, 2)).sum().backward()
            optimizer.step()
            if resume:
                state.restore(state.capture().copied_to_host())
        return model.weight

    torch.testing.assert_close(train(resume=True), train(resume=False), rtol=0, atol=0)
