"""Every CUDA path, on a real GPU. `make gpu-check` runs the tests marked `cuda`, and prints their names as a table.

They use no network, and little enough memory to run side by side. One GPU is enough for all of them.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rdzv
from rdzv.base import devices
from rdzv.formats.tensor_bytes import checksums
from rdzv.group.gloo import GlooGroup
from rdzv.group.nccl import NcclGroup
from rdzv.group.staging import Staged
from rdzv.sync.buffers import BufferBackup
from tests.harness.lab import MAIN, ROOT, WORKLOAD
from tests.test_sync import Worker
from tests.workload.checker import check, curves
from tests.workload.job import Job, full_speed, trains
from tests.workload.prose import ProseJob, check_alike
from tests.workload.toy import Toy

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
needs_nccl = pytest.mark.skipif(not dist.is_nccl_available(), reason="needs NCCL, which exists only on Linux")
over_each_transport = pytest.mark.parametrize("transport", ["Gloo", pytest.param("NCCL", marks=needs_nccl)])
TOLERANCES = {"fp64": 1e-6, "fp32": 1e-4, "tf32": 5e-3, "fp16": 5e-3, "bf16": 2e-2}  # of each step's loss
ON_GPU = ["trainer.device=cuda", "trainer.loader_workers=0"]
TWO_WORKERS = {"nnodes": 1, "flags": ["--nproc_per_node=2"]}


def start(machine, transport, *script, **options):
    if transport == "NCCL":
        return machine.torchrun(WORKLOAD / "own_host.py", *script, **options)
    return machine.torchrun(*script, env={"RDZV_NO_NCCL": 1}, **options)


@pytest.fixture
def gpu():
    return rdzv.pick_device("cuda")


@pytest.fixture
def train_text(train_here, tmp_path):
    """Gives the output and the losses."""
    (path := tmp_path / "squares.txt").write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(1000)))
    text = ["task=text", f"task.path={path}", "task.context=32", "task.sample_bytes=8", "schedule=constant"]
    trainer = ["trainer.steps=20", "trainer.global_batch=16", "trainer.micro_batch=8", "trainer.loader_workers=0"]

    def train(device, *overrides):
        output = train_here(*text, *trainer, f"trainer.device={device}", f"run={device}", *overrides)
        return output, [loss for _, loss in curves(Path("outputs/runs", device))["train/loss"]]

    return train


def test_staging_waits_for_the_gpu_and_reuses_its_pinned_memory(gpu):
    tensor, places = torch.zeros(1 << 22, device=gpu), set()
    for value in range(1, 9):
        torch.cuda._sleep(10**8)  # a copy that did not wait would see the value before
        staged = Staged(tensor.add_(1))
        assert staged.host().is_pinned()
        assert staged.host().eq(2 * value - 1).all()
        places.add(staged.host().add_(1).data_ptr())
        staged.start_copying_back()
        staged.wait()
    assert len(places) <= 3


@pytest.mark.parametrize("precision", TOLERANCES)
def test_each_precision_matches_the_cpu(gpu, train_text, precision):
    if precision in ("tf32", "bf16") and torch.cuda.get_device_capability(gpu) < (8, 0):
        pytest.skip("needs an RTX 30-series GPU or later")
    setting = "fp32" if precision == "tf32" else precision
    output, losses = train_text("cuda", f"trainer.precision={setting}", f"trainer.tf32={precision == 'tf32'}")
    _, expected = train_text("cpu", "trainer.precision=fp64")
    assert f" in {setting}." in output
    assert losses[-1] < 0.8 * losses[0]
    assert losses == pytest.approx(expected, rel=TOLERANCES[precision])


@pytest.mark.slow
def test_a_compiled_model_matches_the_cpu(train_text):
    output, losses = train_text("cuda", "trainer.compile=true")
    assert losses == pytest.approx(train_text("cpu")[1], rel=TOLERANCES["bf16"])
    if ", compiled" not in output:
        pytest.skip(next(line for line in output.splitlines() if "without torch.compile" in line))


def test_no_micro_batch_waits_for_the_gpu(train_text, monkeypatch):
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
        assert "has finished" in train_text("cuda")[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_checksums_match_the_cpus_and_a_large_buffer_is_copied_only_on_a_write(gpu):
    tensors = {"large": torch.randn(3001, 3001).bfloat16().t(), "flags": torch.tensor([True, False, True])}
    assert checksums({name: each.to(gpu) for name, each in tensors.items()}) == checksums(tensors)

    model = torch.nn.Module()
    model.register_buffer("table", torch.ones(3000, 3000, device=gpu))
    backup = BufferBackup(model, {"table": model.table.shape})
    backup.remember()
    assert model.table.sum() > 0 and not backup.maybe_changed()
    model.table.data.zero_()
    backup.roll_back()
    assert model.table.min() == 1


@pytest.mark.parametrize(
    "sync",
    [
        {"mode": "exact", "bucket_mb": 0.001},
        {"mode": "half", "bucket_mb": 0.001},
        {"mode": "powersgd", "rank": 2, "warmup_steps": 2},
        {"mode": "diloco", "every": 3, "warmup_steps": 2},
    ],
    ids=lambda sync: sync["mode"],
)
def test_each_sync_mode_matches_the_cpu(gpu, tmp_path, sync):
    """Two workers on threads, whose shares are fixed, so that even the lossy modes have one right result."""

    def build(device):
        torch.manual_seed(0)
        layers = torch.nn.Linear(30, 40), torch.nn.BatchNorm1d(40), torch.nn.Tanh(), torch.nn.Linear(40, 20)
        return torch.nn.Sequential(*layers).double().to(device)

    def train_pair(*pair):
        def train(rank, model):
            store = dist.FileStore(str(tmp_path / "-".join(each.type for each in pair)), 2)
            group = GlooGroup(store, rank, ["a", "b"], "127.0.0.1", lambda _: None)
            worker, optimizer = Worker(group, model, rdzv.Sync(**sync)), torch.optim.SGD(model.parameters(), lr=0.5)
            for batch in batches[rank].to(pair[rank]):
                assert worker.step(lambda model, x=batch: (model(x) - x[:, :20]).square().mean(), weight=rank + 1)
                optimizer.step()
                if worker.mode.merge_is_due(worker.number):
                    worker.mode.merge(group, worker.number)
            return model.cpu().state_dict()

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(train, range(2), [build(device) for device in pair]))

    cpu, batches = torch.device("cpu"), torch.randn(2, 8, 16, 30, dtype=torch.float64)
    expected = train_pair(cpu, cpu)
    torch.testing.assert_close(train_pair(gpu, gpu), expected, rtol=0, atol=1e-9)
    torch.testing.assert_close(train_pair(gpu, cpu), expected, rtol=0, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("sync", ["exact", "powersgd", "diloco"])
def test_a_gpu_joins_a_cpu_heals_and_outlives_it(lab, sync):
    lab.serve()
    job, (gpu, cpu) = Job(steps=400, dropout=0, eval_every=100, sync=sync), map(lab.machine, ("gpu", "cpu"))
    first = job.start(cpu, "trainer.device=cpu", pace=0.5)
    trains(cpu, steps=13)  # past the warm-up, so that the mode has state of its own
    second = job.start(gpu, *ON_GPU, *(["trainer.loader_workers=2"] if sync == "exact" else []))
    second.expect("Caught up with the others")
    trains(gpu, workers=2, steps=5)
    first.kill()
    assert "Traceback" not in second.wait()
    check(lab.mac.run_folder(), job)


@pytest.mark.slow
@over_each_transport
def test_gpus_regroup_after_a_loss_and_heal_a_newcomer(lab, transport):
    lab.serve()
    job, (a, b) = Job(steps=200, dropout=0, eval_every=100), map(lab.machine, "ab")
    (a.folder / "pace").write_text("0.5")
    first, second = (start(machine, transport, MAIN, *job.overrides(), *ON_GPU) for machine in (a, b))
    trains(a, workers=2)
    second.kill()
    trains(a, workers=1)
    second = start(b, transport, MAIN, *job.overrides(), *ON_GPU)
    second.expect("Caught up with the others")
    trains(b, workers=2)
    full_speed(a)
    for node in (first, second):
        assert set(re.findall(r"Using (\w+)", node.wait())) == {transport}
        assert "Traceback" not in node.output
    check(lab.mac.run_folder(), job)


def test_out_of_memory_halves_the_micro_batch_and_auto_avoids_it(gpu, train_here, monkeypatch):
    """The cap that Windows needs is set on any system here."""
    job, loss, calls = Job(micro_batch=8, dropout=0), Toy.loss, []
    overrides = [*job.overrides(), *ON_GPU, "run=it"]

    def greedy(task, model, batch):
        calls.append(None)
        if len(calls) > 22 and len(batch["y"]) > 5:
            torch.empty(torch.cuda.mem_get_info(gpu)[1], dtype=torch.uint8, device=gpu)
        return loss(task, model, batch)

    monkeypatch.setattr(Toy, "loss", greedy)
    monkeypatch.setattr(devices, "_driver_spills", lambda: True)
    assert "This worker goes on with 4" in train_here(*overrides)
    with pytest.raises(torch.OutOfMemoryError, match="allowed"):  # torch's word for the cap
        greedy(None, None, {"y": range(8)})
    check(Path("outputs/runs/it"), job)
    assert "up to 5 samples fit" in train_here(*overrides, "run=auto", "trainer.micro_batch=auto")
    check(Path("outputs/runs/auto"), job)


@pytest.mark.slow
def test_an_outer_product_needs_no_c_compiler(lab):
    """Hugging Face's rotary embeddings make such a call."""
    code = (
        "import rdzv, torch; a, b = torch.rand(2, 8, 1), torch.rand(2, 1, 8); gpu = rdzv.pick_device('cuda');"
        "print('close:', torch.bmm(a.to(gpu), b.to(gpu)).cpu().allclose(a * b))"
    )
    pc = lab.machine("pc")
    assert "close: True" in pc.python("-c", code, env={"CC": "missing", "TRITON_CACHE_DIR": pc.folder}).wait()


@needs_nccl
def test_nccl_groups_are_aborted_and_rebuilt(gpu):
    for _ in range(3):
        gloo = GlooGroup(dist.HashStore(), 0, ["a"], "127.0.0.1", lambda _: None)
        group = NcclGroup(gloo, dist.HashStore(), lambda _: None)
        group.connect(gpu, lambda _: None)
        group.start_sum(tensor := torch.full([1000], 3.0, device=gpu))
        group.start_broadcast(tensor, 0)
        group.wait()
        assert tensor.eq(3).all()
        group.start_sum(tensor)
        group.close()


@needs_nccl
@pytest.mark.slow
def test_nccl_lets_go_of_a_peer_that_never_comes(lab):
    assert "NCCL has let go" in lab.machine("pc").python(WORKLOAD / "absent_peer.py").wait()


@pytest.mark.slow
def test_a_plain_script_has_every_operation_over_gloo(lab):
    lab.serve()
    node = start(lab.machine("pc"), "Gloo", WORKLOAD / "collectives.py", "cuda", **TWO_WORKERS)
    assert node.wait().count("All operations work on cuda") == 2


@pytest.mark.slow
@needs_nccl
def test_the_ddp_example_learns_over_nccl(lab):
    lab.serve()
    output = start(lab.machine("pc"), "NCCL", ROOT / "examples/ddp.py", **TWO_WORKERS).wait()
    assert "Using NCCL" in output
    assert float(re.search(r"Mean squared error: (\d+\.\d+)", output)[1]) < 0.1


@pytest.mark.slow
@over_each_transport
@pytest.mark.parametrize("mode", ["fsdp", "pipeline", "tensor"])
def test_each_sharded_mode_matches_the_cpu(lab, train_here, mode, transport):
    lab.serve()
    job = ProseJob(lab.folder, mode, steps=8)
    node = start(lab.machine("pc"), transport, MAIN, *job.overrides(), *ON_GPU, **TWO_WORKERS)
    assert f"Using {transport}" in node.wait()
    train_here(*job.but(parallel="data").overrides(), "trainer.device=cpu")
    check_alike(lab.mac.run_folder(), Path("outputs/runs/it"))
