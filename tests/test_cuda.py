"""On a real card. Two workers can share one over Gloo; NCCL then has a single rank."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rdzv
from rdzv.group.gloo import GlooGroup
from rdzv.group.nccl import NcclGroup
from rdzv.group.staging import Staged
from tests.harness.lab import WORKLOAD
from tests.workload.checker import check, curves
from tests.workload.job import Job, full_speed, trains
from tests.workload.prose import ProseJob, check_alike

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")]

TEXT = ["task=text", f"task.path={WORKLOAD}", "trainer.steps=30", "trainer.device=cuda", "trainer.loader_workers=0"]


def test_staging_waits_for_the_card_and_reuses_its_pinned_memory():
    tensor, places = torch.zeros(1 << 22, device="cuda"), set()
    for value in range(1, 9):
        torch.cuda._sleep(10**8)  # a copy that did not wait would see the value before
        staged = Staged(tensor.add_(1))
        assert staged.host().is_pinned()
        assert staged.host().eq(2 * value - 1).all()
        places.add(staged.host().add_(1).data_ptr())
        staged.start_copying_back()
        staged.wait()
    assert len(places) <= 3


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs NCCL")
def test_nccl_groups_are_aborted_and_rebuilt():
    for _ in range(3):
        gloo = GlooGroup(dist.HashStore(), 0, ["a"], "127.0.0.1", lambda _: None)
        group = NcclGroup(gloo, dist.HashStore(), lambda _: None)
        group.connect(torch.device("cuda", 0), lambda _: None)
        group.start_sum(tensor := torch.full([1000], 3.0, device="cuda"))
        group.start_broadcast(tensor, 0)
        group.wait()
        assert tensor.eq(3).all()
        group.start_sum(tensor)
        group.close()


@pytest.mark.slow
def test_two_workers_on_a_card_and_one_on_the_cpu_survive_a_loss(lab):
    lab.serve()
    job, (a, b, cpu) = Job(steps=400, dropout=0), map(lab.machine, ("a", "b", "cpu"))
    first, second = (job.start(machine, "trainer.device=cuda:0", pace=0.2) for machine in (a, b))
    first.expect("Using Gloo, as .* (share a GPU|has no NCCL)")
    third = job.start(cpu, "trainer.device=cpu")
    trains(cpu, workers=3)
    second.kill()
    trains(a, workers=2)
    full_speed(a)
    first.wait()
    third.wait()
    check(lab.mac.run_folder(), job)


@pytest.mark.slow
def test_a_plain_script_has_every_operation(lab):
    lab.serve()
    node = lab.machine("pc").torchrun(WORKLOAD / "collectives.py", "cuda:0", nnodes=1, flags=["--nproc_per_node=2"])
    assert node.wait().count("All operations work on cuda") == 2


@pytest.mark.parametrize("setting", ["trainer.precision=auto", "trainer.precision=fp16", "trainer.compile=true"])
def test_text_learns(train_here, setting):
    train_here(*TEXT, setting, "run=it")
    losses = [loss for _, loss in curves(Path("outputs/runs/it"))["train/loss"]]
    assert losses[-1] < 0.8 * losses[0]


def test_no_micro_batch_waits_for_the_card(train_here, monkeypatch):
    backward, commit = rdzv.Step.backward, rdzv.Step.commit

    def forbid(*arguments, last):
        torch.cuda.set_sync_debug_mode("error")
        backward(*arguments, last=last)

    def allow(step):
        torch.cuda.set_sync_debug_mode("default")
        return commit(step)

    monkeypatch.setattr(rdzv.Step, "backward", forbid)
    monkeypatch.setattr(rdzv.Step, "commit", allow)
    try:
        assert "has finished" in train_here(*TEXT)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["fsdp", "pipeline", "tensor"])
def test_a_divided_model_trains_as_a_whole_one_on_the_cpu(lab, train_here, mode):
    """Over NCCL if there are two cards, and else over staged Gloo."""
    lab.serve()
    job = ProseJob(lab.folder, mode, steps=8)
    job.start(lab.machine("pc"), "trainer.device=cuda", pace=0, nnodes=1, flags=["--nproc_per_node=2"]).wait()
    train_here(*job.but(parallel="data").overrides(), "trainer.device=cpu")
    check_alike(lab.mac.run_folder(), Path("outputs/runs/it"))
