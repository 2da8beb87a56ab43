"""parallel=fsdp, pipeline and tensor, judged against parallel=data in one process."""

import gc
import re
import runpy
import shlex
import shutil
import sys
import weakref
from functools import partial
from itertools import pairwise, product
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import rdzv
from rdzv.base.paths import RunFolder
from rdzv.base.timeouts import timeouts
from rdzv.tools.export import export
from tests.harness.lab import ROOT, WORKLOAD
from tests.harness.processes import until
from tests.workload.checker import check, curves, newest
from tests.workload.job import Job, arm, commits, full_speed, trains
from tests.workload.prose import ProseJob, check_alike
from tests.workload.run import saved_step
from train.parallel.capacity import Capacity
from train.parallel.stages import Cost, partition


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    """A worker that is alone gets every layer, whatever its speed."""
    monkeypatch.setattr("train.parallel.capacity.TIMING_SECONDS", 0)


@pytest.fixture
def prose(tmp_path):
    return ProseJob(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "then"), [("fsdp", "data"), ("pipeline", "tensor")])
def test_a_run_grows_from_two_workers_to_three_loses_one_and_changes_its_mode(lan, train_here, prose, mode, then):
    lan.serve()
    a, b, c = map(lan.machine, "abc")
    train_here(*prose.but(steps=4).overrides(), f"output_dir={b.folder / 'outputs'}")  # which only b has
    job, often = prose.but(parallel=mode), "checkpoint.every_seconds=1"
    first, second = (job.start(pc, often, nnodes="2:8", pace=1) for pc in (a, b))
    first.expect("Resuming from step 4,")
    third = job.start(c, often, nnodes="2:8", pace=0)
    trains(c, workers=3, steps=1)
    full_speed(a, b)
    joined = trains(a, workers=3, steps=1)
    assert [each.step for each in commits(a)] == list(range(5, 5 + len(commits(a)))), "a join lost a step"
    assert commits(a)[0].workers == 2
    if mode == "fsdp":
        regroups = first.count("Regrouping")
        arm(b, "hold the GIL for 4")
        second.expect("TRAP hold")
        trains(a, workers=3)
        assert first.count("Regrouping") == regroups

    until(lambda: saved_step(lan.mac) >= joined.step, "a checkpoint of three parts")
    saved = saved_step(lan.mac)
    b.port.pull_cable() if mode == "pipeline" else second.kill()  # a message to a silent peer never ends
    trains(c, workers=2)
    assert int(re.findall(r"Resuming from step (\d+)", third.output)[-1]) >= saved
    assert not list(c.run_folder().glob("checkpoints/*")), "a node was sent the whole"

    for node in (first, third):
        node.ctrl_c()
    for node in (first, third):
        assert "Traceback" not in node.wait("failure")
    assert saved_step(lan.mac) >= commits(a)[-1].step
    assert len({each.pid for each in commits(a)}) == 1

    job = prose.but(steps=saved_step(lan.mac) + 2)
    output = train_here(*job.but(parallel=then).overrides(), f"output_dir={lan.mac.folder}/outputs")
    assert f"Resuming from step {job.steps - 2}," in output
    train_here(*job.overrides())
    check_alike(lan.mac.run_folder(), Path("outputs/runs/it"), first_step=5)


@pytest.mark.slow
def test_a_pipeline_waits_until_it_fits_runs_through_the_relay_and_outlives_a_hang_and_a_death(lan, train_here, prose):
    """With dropout, which must not depend on where the layers are cut."""
    lan.serve()
    a, b = map(lan.machine, "ab")
    b.port.drop_inbound("reject with tcp reset")
    job, dropout, small = prose.but(parallel="pipeline", steps=10), "task.dropout=0.2", "parallel.memory_gb=0.00022"
    first = job.start(a, dropout, small, pace=0)
    assert first.expect(r"does not fit: its 5 layers need (\S+) GB.*\nWaiting for more nodes")[1] == "0.000286"
    arm(b, "hang")
    second = job.start(b, dropout, small, pace=0, flags=["--max-restarts=1"])
    first.expect("b hangs in its own code")
    arm(b, "save")
    (b.folder / "release").write_text("yes")
    assert "TRAP save" in second.wait()
    assert "Using the relay" in first.wait()
    assert [each.step for each in commits(a)].count(1) == 3
    train_here(*job.overrides(), dropout)
    check_alike(run := lan.mac.run_folder(), Path("outputs/runs/it"))
    assert not [*run.glob("parts/*/*"), *a.run_folder().glob("parts/*/*")]

    export(RunFolder(lan.mac.folder / "outputs", "it"), Path("it.safetensors"))
    for mode in ("fsdp", "data"):
        train_here(*job.but(parallel=mode, steps=1).overrides(), "trainer.init_from=it.safetensors", f"run={mode}")
    check_alike(Path("outputs/runs/fsdp"), Path("outputs/runs/data"))


@pytest.mark.slow
def test_parts_of_format_2_that_never_reached_the_mac_are_sent_at_the_next_start(lab, train_here, prose):
    lab.serve()
    pc, job = lab.machine("pc"), prose.but(steps=5)
    shutil.copytree(ROOT / "tests/formats/2", pc.folder / "outputs/runs/it/parts")  # two workers of parallel=tensor
    assert "Resuming from step 2," in job.but(parallel="pipeline").start(pc, pace=0, nnodes=1).wait()
    train_here(*job.overrides())
    torch.testing.assert_close(newest(lab.mac.run_folder())[1], newest(Path("outputs/runs/it"))[1], rtol=0, atol=1e-5)


@pytest.mark.slow
def test_awkward_models_on_two_workers_of_one_machine_without_a_coordinator(lab, train_here):
    """The toy has tied, frozen and rarely used parameters."""
    pc, job = lab.machine("pc"), Job(steps=12, eval_every=6)
    toy = [*job.overrides(), "optimizer=sgd", "optimizer.weight_decay=0", "optimizer.momentum=0", "run=it"]
    command = pc.launcher, "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2", WORKLOAD / "awkward.py"
    output = pc.start(*command, *toy, "parallel=fsdp").wait()
    train_here(*toy)
    torch.testing.assert_close(newest(pc.run_folder("it"))[1], newest(Path("outputs/runs/it"))[1], rtol=0, atol=1e-9)
    assert "uneven: trained" in output
    assert re.search("heads: The task's tensor_plan does not work on 2 workers: .*shape", output)
    assert "skips: parallel=fsdp cannot be used: every pass must run the same layers" in output


@pytest.mark.slow
def test_the_example_of_a_users_own_team_gives_one_result_alone_and_on_two_workers(lab, monkeypatch):
    lab.serve()
    one, two = map(lab.machine, ("one", "two"))
    node = two.torchrun(WORKLOAD / "own_team.py", nnodes=1, flags=["--nproc_per_node=2"])
    monkeypatch.chdir(one.folder)
    for mode in ("fsdp", "tensor"):
        monkeypatch.setattr(sys, "argv", ["own_team.py", mode])
        runpy.run_path(str(ROOT / "examples/own_team.py"))
    assert node.wait().count("the test says so") == 2
    runs = [pc.run_folder(f"own-{mode}*") for pc in (one, lab.mac) for mode in ("fsdp", "tensor")]
    losses = [dict(curves(run)["train/loss"]) for run in runs]
    assert losses[0][30] < losses[0][1] / 5
    assert losses[1:] == [pytest.approx(losses[0], rel=1e-4)] * 3


def test_a_job_that_leaves_its_loop_is_saved_there(tmp_path):
    def job(team):
        torch.distributed.barrier()
        with pytest.raises(rdzv.RdzvError, match="lacks all_gather"):
            torch.distributed.all_gather([torch.ones(1)], torch.ones(1))
        with pytest.raises(rdzv.RdzvError, match="For FSDP, call set_gradient_divide_factor"):
            torch.distributed.all_reduce(torch.ones(1), torch.distributed.ReduceOp.AVG)
        for step in team.steps({"model": model}):
            step.backward(model.weight.sum())
            if step.commit() and step.number == 3:
                break

    model = nn.Linear(1, 1)
    with rdzv.Team(model, rdzv.Settings(steps=9, run="it", directory=tmp_path), torch.device("cpu")) as team:
        team.work(job)
    assert newest(tmp_path / "runs/it")[0].position.step == 3


def test_a_job_that_hangs_before_its_first_step_says_where(tmp_path, monkeypatch, capsys):
    def job(team):
        until(lambda: said.append(capsys.readouterr().err) or "has been setting up for" in "".join(said), "a word")

    monkeypatch.setattr(timeouts, "hang_first_time", 0.3)
    said = []
    with rdzv.Team(nn.Linear(1, 1), rdzv.Settings(steps=1, directory=tmp_path), torch.device("cpu")) as team:
        team.work(job)
    assert "in job" in "".join(said)


def test_a_regroup_frees_the_last_jobs_model_without_a_pass_over_all_of_torch(tmp_path):
    def job(team):
        assert not any(each() for each in earlier)
        assert len(gc.get_objects()) < everything / 10
        model = nn.Linear(1, 1)
        model.cycle = [model]
        earlier.append(weakref.ref(model))
        if len(earlier) < 3:
            team.regroup("for the test")

    earlier, everything = [], len(gc.get_objects())
    with rdzv.Team(nn.Linear(1, 1), rdzv.Settings(steps=1, directory=tmp_path), torch.device("cpu")) as team:
        team.work(job)
    assert len(earlier) == 3 and gc.get_freeze_count() == 0


def test_a_finished_run_says_so_and_other_settings_are_refused(train_here):
    job = Job(steps=6, eval_every=3)
    train_here(*job.overrides(), "run=it")
    assert "has already finished" in train_here(*job.overrides(), "run=it", "parallel=fsdp")
    with pytest.raises(rdzv.RdzvError, match="other settings"):
        train_here(*job.overrides(), "run=it", "parallel=fsdp", "seed=1")
    check(Path("outputs/runs/it"), job)


@pytest.mark.slow
def test_a_step_that_overflows_in_fp16_is_run_again_and_a_nan_stops_the_run(train_here, prose, monkeypatch):
    settings = prose.but(parallel="pipeline", steps=3).overrides()
    monkeypatch.setattr("rdzv.sync.scaling.FIRST_SCALE", 2.0**24)
    for precision in ("fp16", "fp32"):
        train_here(*settings, f"trainer.precision={precision}", f"run={precision}")
    found, expected = (dict(curves(Path("outputs/runs", each))["train/loss"]) for each in ("fp16", "fp32"))
    assert found == pytest.approx(expected, rel=1e-3)
    with pytest.raises(rdzv.Diverged, match="at step 2"):
        train_here(*settings, "trainer.precision=fp32", "optimizer.lr=1e30")


@pytest.mark.parametrize("mode", ["fsdp", "pipeline", "tensor"])
def test_the_example_in_the_docs_trains(train_here, mode):
    pages = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("tasks.md", "large-models.md"))
    for content, name in re.findall(r"```(?:python|yaml)\n(# (\S+)\n.*?)```", pages, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    command = shlex.split(re.search(r"^python train/main.py (.*ShardedSpirals.*)", pages, re.MULTILINE)[1])
    train_here(*command, f"parallel={mode}", "trainer.steps=20", "run=it")
    losses = [loss for _, loss in curves(Path("outputs/runs/it"))["train/loss"]]
    assert losses[-1] < losses[0]


class Odd:
    def __init__(self, fault):
        self.fault = fault

    def build_model(self):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
        if self.fault in ("tied", "alike", "unalike"):
            model[2].weight = model[0].weight
        if self.fault == "scalar":
            model[0].gain = nn.Parameter(torch.tensor(1.0))
        if self.fault == "reads":
            model[1].register_forward_hook(lambda *given: given[2] * given[2].sum().item())
        return model

    def build_data(self):
        return torch.ones(8, 2), None

    def loss(self, model, batch):
        output = model(model(batch)) if self.fault == "twice" else model(batch)
        return output.mean() + (next(model.parameters()).sum() if self.fault == "penalty" else 0), {}

    def tensor_plan(self, model):
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import ColwiseParallel

        style = ColwiseParallel(output_layouts=Replicate())
        return {"plan": {"*.0": style}, "alike": {"[02]": style}, "unalike": {"0": style}}.get(self.fault, {})


@pytest.fixture
def train_odd(train_here):
    Path("conf/task").mkdir(parents=True)
    Path("conf/task/odd.yaml").write_text(f"_target_: {__name__}.Odd\nfault: null")
    return partial(train_here, "--config-dir=conf", "task=odd")


def test_tied_parameters_that_are_sharded_alike_stay_tied(train_odd):
    for mode in ("tensor", "data"):
        train_odd("task.fault=alike", "trainer.precision=fp64", f"parallel={mode}", f"run={mode}")
    check_alike(Path("outputs/runs/tensor"), Path("outputs/runs/data"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel=pipeline task.fault=tied", "0.weight is in 2"),
        ("parallel=pipeline task.fault=twice", "calls it twice"),
        ("parallel=pipeline task.fault=penalty", "uses model.parameters"),
        ("parallel=pipeline task.fault=reads", "on the meta device"),
        ("parallel=pipeline parallel.memory_gb=1e-7", "does not fit: its 3 layers need"),
        ("parallel=fsdp parallel.memory_gb=1e-7", "does not fit"),
        ("parallel=fsdp task.fault=scalar", "0.gain has no dimension"),
        ("parallel=fsdp optimizer._target_=torch.optim.Adafactor", "state cannot be sharded"),
        ("parallel=fsdp sync=half", "sync=half: it works with parallel=data only"),
        ("parallel=fsdp trainer.compile=true", "parallel=data only"),
        ("parallel=tensor", "no method tensor_plan"),
        ("parallel=tensor task.fault=plan", r"names \*.0, which is no module"),
        ("parallel=tensor task.fault=unalike", "0.weight and 2.weight are tied"),
        ("parallel=tensor task.fault=alike parallel.memory_gb=1e-7", "does not fit"),
    ],
)
def test_what_cannot_be_sharded_is_refused_at_the_start(train_odd, overrides, message):
    with pytest.raises(rdzv.RdzvError, match=message):
        train_odd(*overrides.split())
    assert not list(Path().glob("outputs/runs/*/checkpoints/*"))


def test_a_pipeline_never_unpickles_what_a_neighbour_sends():
    from torch.distributed.pipelining import PipelineStage

    from train.parallel.pipeline import _StageWithKnownShapes

    assert "recv_object_list" in PipelineStage._recv_meta.__code__.co_names, "torch now unpickles elsewhere"
    with pytest.raises(rdzv.RdzvError, match="does not know its shapes"):
        _StageWithKnownShapes._recv_meta(None, 0)


def test_stages_follow_speed_until_memory_forbids():
    layers = [Cost(1, 10, 1)] * 12
    assert partition(layers, [Capacity("a", 1000, 1), Capacity("b", 1000, 3)]) == [range(3), range(3, 12)]
    assert partition(layers, [Capacity("a", 1000, 1), Capacity("b", 55, 3)]) == [range(7), range(7, 12)]
    assert partition(layers, [Capacity("a", 60, 1), Capacity("b", 60, 3)]) == [range(6), range(6, 12)]
    assert partition(layers, [Capacity("a", 60, 1), Capacity("b", 59, 3)]) is None


@given(
    st.lists(st.builds(Cost, st.integers(0, 9), st.integers(0, 9), st.just(0)), min_size=1, max_size=5),
    st.lists(st.builds(Capacity, st.just(""), st.integers(1, 30), st.integers(1, 4)), min_size=1, max_size=3),
)
def test_no_other_partition_is_faster(layers, workers):
    def seconds(stages):
        own = [(layers[stage.start : stage.stop], worker) for stage, worker in zip(stages, workers, strict=True)]
        fits = all(sum(each.state_bytes for each in some) <= worker.memory for some, worker in own)
        return max(sum(each.operations for each in some) / worker.speed for some, worker in own) if fits else None

    ends = [each for each in product(range(1, len(layers) + 1), repeat=len(workers) - 1) if list(each) == sorted(each)]
    times = [seconds([range(*pair) for pair in pairwise([0, *each, len(layers)])]) for each in ends]
    chosen = partition(layers, workers)
    assert (chosen and seconds(chosen)) == min((each for each in times if each is not None), default=None)
