"""What does not change is stored once and is not sent twice, and no change is missed."""

import errno
import os
import shutil
import threading
from contextlib import ExitStack, closing, suppress
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import rdzv
from rdzv.base.identity import Identity
from rdzv.base.paths import RunFolder
from rdzv.base.timeouts import timeouts
from rdzv.formats import checkpoint_dir, unchanged_files
from rdzv.formats.checkpoint_dir import CheckpointDir, verify
from rdzv.formats.manifest import Part, Position
from rdzv.formats.snapshot import Snapshot
from rdzv.tools.export import export
from rdzv.worker.checkpoints.manager import CheckpointManager
from tests.in_process import workload
from tests.in_process.hub import ThreadHub
from tests.in_process.links import this_node
from tests.in_process.run import ThreadRun
from tests.in_process.traffic import count_traffic
from tests.workload.checker import newest

BASE_BYTES = 2 * 8 * 6 * 100_000
BASE = ["wide", "narrow"]


class Adapted(nn.Module):
    """A frozen parameter and a buffer, beside a little that is trained."""

    def __init__(self, seed=0, width=100_000):
        super().__init__()
        draw = torch.Generator().manual_seed(seed)
        self.wide = nn.Parameter(torch.randn(6, width, dtype=torch.float64, generator=draw), requires_grad=False)
        self.register_buffer("narrow", torch.randn(width, 6, dtype=torch.float64, generator=draw))
        self.adapter = nn.Parameter(torch.zeros(1000, 12, dtype=torch.float64))

    def forward(self, x):
        return (x @ self.wide[:, :1000]).tanh() @ self.adapter / 30 + self.narrow[:2].flatten()


def build(**options):
    model = Adapted(**options)
    return model, torch.optim.AdamW(model.parameters(), lr=0.02)


TRAINED_BYTES = 3 * Adapted(width=1).adapter.nbytes


def train(steps, after_step=lambda *_: None, folder="outputs", seed=0, width=100_000, **settings):
    """It saves at every step."""
    model, optimizer = build(seed=seed, width=width)
    settings = rdzv.Settings(steps=steps, run="it", directory=folder, **settings)
    with rdzv.Replica({"model": model, "optimizer": optimizer}, settings) as replica:
        for step in replica.steps():
            if step.is_evaluation:
                step.measure({"loss": abs(step.number - 2)})
            else:
                step.backward(workload.loss_of(model, step.number, 0))
            if step.commit() and not step.is_evaluation:
                optimizer.step()
                after_step(step.number, model)
            if step.is_evaluation or not settings.evaluate_every:
                replica._save()
    return model


FOLDER = RunFolder(Path("outputs"), "it")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RDZV_HOME", str(tmp_path / "home"))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def check_equal(weights, model):
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=0)


def test_a_frozen_base_is_stored_once_is_never_copied_and_is_in_the_export(monkeypatch):
    copied, copy = [], Snapshot.copied_to_host
    monkeypatch.setattr(Snapshot, "copied_to_host", lambda *a, **k: copied.append(copy(*a, **k)) or copied[-1])
    train(4)
    written = {path: path.stat().st_mtime_ns for path in FOLDER.checkpoints.glob("unchanged/*")}
    monkeypatch.setattr(unchanged_files.UnchangedFiles, "add", lambda *_: pytest.fail("written again"))
    model = train(8, checkpoint_keep=2, weights_metadata={"labels": "cat, dog"})
    assert len(copied) == 8
    assert max(sum(tensor.nbytes for tensor in each.tensors.values()) for each in copied) < 1.01 * TRAINED_BYTES
    assert {path: path.stat().st_mtime_ns for path in FOLDER.checkpoints.glob("unchanged/*")} == written
    assert BASE_BYTES < size_of(FOLDER.path) < 1.1 * BASE_BYTES
    export(FOLDER, Path("it.safetensors"))
    check_equal(load_file("it.safetensors"), model)
    assert rdzv.fetch_weights("it").read_bytes() == Path("it.safetensors").read_bytes()
    with safe_open("it.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "labels": "cat, dog"}


def shuffle_now_and_then(step, model):
    """Neither `requires_grad`, torch's version counter nor a sum of bits shows these."""
    if step % 3 == 0:
        model.wide.data.copy_(model.wide.flip(1))
    if step in (4, 7):
        model.narrow.numpy()[[0, 1]] = model.narrow.numpy()[[1, 0]]


@pytest.mark.parametrize("reloaded", [[], BASE])
def test_a_change_to_a_frozen_tensor_is_saved(reloaded):
    options = {"width": 1000, "reloaded_weights": reloaded, "checkpoint_keep": 1}
    straight = train(10, shuffle_now_and_then, "straight", **options)
    for steps in (2, 3, 5, 6, 8, 10):
        resumed = train(steps, shuffle_now_and_then, **options)
    check_equal(resumed.state_dict(), straight)
    manifest = newest(FOLDER.path)[0]
    assert {path.name for path in FOLDER.checkpoints.glob("unchanged/*")} == manifest.lone_files.keys()


def test_a_base_that_is_built_differently_each_time_comes_from_the_checkpoint():
    train(2, width=1000)
    check_equal(train(4, seed=1, width=1000).state_dict(), train(4, folder="straight", width=1000))


def test_reloaded_weights_are_not_stored_and_others_are_refused():
    train(2, reloaded_weights=BASE)
    check_equal(train(4, reloaded_weights=BASE).state_dict(), train(4, folder="straight"))
    assert size_of(FOLDER.checkpoints / "step-00000004") < 1.2 * TRAINED_BYTES
    assert size_of(FOLDER.path) < BASE_BYTES / 8
    assert list(load_file(rdzv.fetch_weights("it"))) == ["adapter"]
    with pytest.raises(rdzv.RdzvError, match=r"other pretrained weights.* 2 tensors, the first of which is narrow"):
        train(6, seed=1, reloaded_weights=BASE)
    with pytest.raises(rdzv.RdzvError, match=r"python train/export\.py it FOLDER"):
        export(FOLDER, Path("it.safetensors"))
    with pytest.raises(rdzv.RdzvError, match="names 'wid', which is no tensor"):
        train(6, reloaded_weights=["wid"])
    assert newest(FOLDER.path)[0].position.step == 4


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-8] + bytes(8))])
def test_a_damaged_file_that_all_checkpoints_share_is_written_again(capsys, damage):
    train(3, width=1000)
    path = next(FOLDER.checkpoints.glob("unchanged/*"))
    damage(path)
    with suppress(FileNotFoundError):
        os.utime(path, (0, 0))  # a test can be quicker than the disk's clock
    with pytest.raises(rdzv.RdzvError, match="own command repairs it"):
        export(FOLDER, Path("it.safetensors"))
    model = train(4, width=1000)
    assert "Resuming from step 3" in capsys.readouterr().err
    check_equal(newest(FOLDER.path)[1], model)


def test_a_kill_at_any_point_of_saving_and_pruning_leaves_whole_checkpoints(tmp_path, monkeypatch):
    """A copy of the folder, taken before each change to it, is what a kill would leave."""
    copies, one_at_a_time = [], threading.Lock()  # no thread may change the folder while another copies it

    def copying_first(change):
        def call(*arguments, **options):
            with one_at_a_time:
                if FOLDER.checkpoints.exists():
                    copies.append(shutil.copytree(FOLDER.checkpoints, tmp_path / f"kill-{len(copies)}"))
                return change(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        train(9, shuffle_now_and_then, width=1000, evaluate_every=1, checkpoint_keep=1)
    assert len(copies) > 40
    for copy in [*copies, FOLDER.checkpoints]:
        for manifest in CheckpointDir(copy, pytest.fail).manifests():
            verify(copy / manifest.name, manifest)
    best = export(FOLDER, Path("best.safetensors"), best=True)
    assert best.position.step == 2
    check_equal(load_file("best.safetensors"), train(2, folder="straight", width=1000))


def test_files_that_a_kill_left_behind_go_in_the_end_but_not_those_of_a_checkpoint_set_aside(monkeypatch):
    train(2, width=1000)
    (FOLDER.checkpoints / "step-00000002").rename(FOLDER.checkpoints / "damaged-2")
    shutil.rmtree(FOLDER.checkpoints / "step-00000001")
    kept = set(FOLDER.checkpoints.glob("unchanged/*"))
    (orphan := FOLDER.checkpoints / "unchanged/.partial-1").touch()
    train(1, seed=1, width=1000, checkpoint_keep=1)
    assert orphan.exists()
    monkeypatch.setattr(timeouts, "abandoned_scratch", -1)
    train(2, seed=1, width=1000, checkpoint_keep=1)
    assert kept < set(FOLDER.checkpoints.glob("unchanged/*"))
    assert not orphan.exists()


def test_format_3_still_opens(capsys):
    shutil.copytree(Path(__file__).parent / "formats/3", FOLDER.checkpoints)
    model = nn.ParameterDict({"reloaded": torch.arange(9.0), "frozen": torch.zeros(5000), "trained": torch.zeros(2)})
    settings = rdzv.Settings(steps=2, run="it", reloaded_weights=["reloaded"])
    with rdzv.Replica({"model": model}, settings) as replica:
        assert not list(replica.steps())
    assert (model["frozen"].sum(), model["trained"].sum()) == (5000, 4)


def test_export_takes_the_best_a_step_or_the_coordinators(tmp_path, monkeypatch):
    train(5, width=1000, evaluate_every=1, checkpoint_keep=2)
    target = Path("new/it.safetensors")
    with closing(ThreadHub(FOLDER.root)) as hub:
        client = hub.new_route().client
        for module in ("rdzv.tools.export", "rdzv.client.weights"):
            monkeypatch.setattr(f"{module}.find_hub", lambda _: client)
        for folder, endpoint in [(FOLDER, None), (RunFolder(tmp_path / "empty", "it"), "mac")]:
            for steps, choice in [(5, {}), (2, {"best": True}), (4, {"step": 4})]:
                assert export(folder, target, endpoint=endpoint, **choice).position.step == steps
                check_equal(load_file(target), train(steps, folder=f"straight-{steps}", width=1000))
                fetched = rdzv.fetch_weights("it", folder.root, endpoint=endpoint, **choice)
                assert fetched.read_bytes() == target.read_bytes()
            with pytest.raises(rdzv.RdzvError, match=r"no checkpoint of step 3\. It has those of these steps: 2, 4, 5"):
                export(folder, target, step=3, endpoint=endpoint)
    assert list(target.parent.iterdir()) == [target]
    assert len(list(tmp_path.glob("home/cache/weights/*/*/model.safetensors"))) == 2
    with pytest.raises(rdzv.RdzvError, match="no best checkpoint, as none was evaluated"):
        export(RunFolder(Path("straight-2"), "it"), target, best=True)
    with pytest.raises(rdzv.RdzvError, match="not for both"):
        export(FOLDER, target, best=True, step=2)


@pytest.fixture
def traffic(monkeypatch):
    return count_traffic(monkeypatch)


@pytest.mark.parametrize("reloaded", [[], BASE])
def test_uploads_heals_and_resumes_move_only_what_the_other_side_lacks(tmp_path, monkeypatch, traffic, reloaded):
    monkeypatch.setattr(workload, "build", build)
    with closing(ThreadRun(tmp_path, monkeypatch, reloaded_weights=reloaded, evaluate_every=None)) as run:
        a, b = run.start("ab")
        before = traffic["heal", "b"]
        (c := run.node("c").start()).trains(workers=3)
        assert TRAINED_BYTES <= traffic["heal", "c"] < 1.2 * TRAINED_BYTES
        assert traffic["heal", "b"] == before
        for node in (a, b):
            node.kill()
        c.trains(workers=1)
        c.order_to_leave()
        c.wait("left")
        base = 0 if reloaded else BASE_BYTES
        assert base + TRAINED_BYTES < traffic.pop("upload") < base + 1.2 * TRAINED_BYTES

        (d := run.node("d").start()).trains(workers=1)
        assert TRAINED_BYTES < traffic["download", "d"] < 1.2 * TRAINED_BYTES
        run.end_soon()
        d.wait()
        assert TRAINED_BYTES < traffic["upload"] < 1.2 * TRAINED_BYTES
    expected = workload.plain_result(run.steps).weights
    for folder in (run.mac.run_folder, d.run_folder):
        weights = newest(folder)[1]
        assert weights.keys() == expected.keys() - set(reloaded)
        torch.testing.assert_close(weights, {key: expected[key] for key in weights}, rtol=0, atol=1e-9)
        assert size_of(folder / "checkpoints") < base + 3 * TRAINED_BYTES


def test_a_replica_whose_frozen_tensor_was_reordered_gets_that_one_back(tmp_path, monkeypatch, traffic):
    monkeypatch.setattr(workload, "build", lambda: build(width=10_000))
    with closing(ThreadRun(tmp_path, monkeypatch)) as run:
        a, b, c = run.start("abc")
        traffic.clear()
        c.at("its own code", lambda: c.model.wide.data[:, 1000:].copy_(c.model.wide[:, 1000:].flip(1)))
        c.until(lambda: traffic["heal", "c"], "a heal")
        run.finish(a, b, c)
    del traffic["upload"]
    assert traffic == {("heal", "c"): a.model.wide.nbytes}
    assert torch.equal(c.model.wide, a.model.wide)


def test_a_node_with_other_reloaded_weights_is_refused(tmp_path, monkeypatch):
    seeds = iter([0, 1, 0])
    monkeypatch.setattr(workload, "build", lambda: build(width=1000, seed=next(seeds)))
    with closing(ThreadRun(tmp_path, monkeypatch, reloaded_weights=BASE)) as run:
        (a,) = run.start("a")
        with pytest.raises(rdzv.RdzvError, match="pretrained weights as loaded"):
            run.node("b").start().wait()
        a.trains(workers=1)


@pytest.mark.parametrize("seed", [0, 1])
def test_damage_on_the_hub_costs_its_checkpoints_only_if_a_node_lacks_that_tensor(tmp_path, monkeypatch, seed):
    seeds = iter([0, seed, seed])
    monkeypatch.setattr(workload, "build", lambda: build(width=1000, seed=next(seeds)))
    with closing(ThreadRun(tmp_path, monkeypatch)) as run:
        (a,) = run.start("a")
        a.order_to_leave()
        a.wait("left")
        path = next(run.mac.run_folder.glob("checkpoints/unchanged/*"))
        path.write_bytes(bytes(path.stat().st_size))
        (b := run.node("b").start()).trains()
        assert (b.commits[0].step == 1) == bool(seed)
        run.end_soon()
        b.wait()
    torch.testing.assert_close(newest(run.mac.run_folder)[1], dict(workload.plain_result(run.steps).weights))


def test_a_node_that_cannot_write_still_resumes_and_delivers(tmp_path, monkeypatch):
    def on_b_only(owner, name):
        works = getattr(owner, name)

        def call(*arguments, **options):
            if getattr(this_node.get(None), "name", "") == "b":
                raise OSError(errno.ENOSPC, "No space left on device")
            return works(*arguments, **options)

        monkeypatch.setattr(owner, name, call)

    seeds = iter([0, 1, 0])
    monkeypatch.setattr(workload, "build", lambda: build(width=1000, seed=next(seeds)))
    on_b_only(unchanged_files.UnchangedFiles, "add")
    on_b_only(checkpoint_dir.CheckpointDir, "commit")
    with closing(ThreadRun(tmp_path, monkeypatch)) as run:
        (a,) = run.start("a")
        a.order_to_leave()
        a.wait("left")
        (b := run.node("b").start()).expect("Resuming from step")
        run.finish(b)


def test_the_frozen_shards_of_a_team_are_sent_once_and_joined_into_one_file(tmp_path, traffic):
    base, identity = torch.randn(100, 1000), Identity(adjustable={"steps": "3"})

    def part(rank, step):
        tensors = {"model/base": base.chunk(2, 1)[rank], "model/head": torch.full([2], float(step))}
        tree = {"model": {"dict": [[path[6:], {"tensor": path}] for path in tensors]}}
        return Snapshot(tensors, {"whole": tree, "cuts": {"model/base": 1}}, {"labels": "cat"})

    with closing(ThreadHub(FOLDER.root)) as hub, ExitStack() as opened:
        managers = []
        for rank in range(2):
            manager = CheckpointManager(RunFolder(tmp_path / str(rank), "it"), hub.new_route().client, identity, keep=3)
            managers.append(opened.enter_context(closing(manager)))
            manager.set_part(Part(team="a", rank=rank, size=2))
            manager.history.observe(part(rank, 0), 0)
        for step, (rank, manager) in product([1, 2, 3], enumerate(managers)):
            manager.save(part(rank, step), Position(step=step))
            assert manager.wait_until_delivered(60)
    assert base.nbytes < traffic["upload"] < 1.1 * base.nbytes
    assert base.nbytes < size_of(FOLDER.path) < 1.1 * base.nbytes
    torch.testing.assert_close(newest(FOLDER.path)[1], {"base": base, "head": torch.full([2], 3.0)}, rtol=0, atol=0)
    with safe_open(rdzv.fetch_weights("it"), "pt") as file:
        assert file.metadata()["labels"] == "cat"


def test_a_team_resumes_from_shared_files():
    def job(team):
        for step in team.steps({"model": model, "optimizer": optimizer}):
            step.backward(workload.loss_of(model, step.number, 0))
            if step.commit():
                optimizer.step()

    for steps, seed in [(2, 0), (4, 1)]:
        model, optimizer = build(width=1000, seed=seed)
        with rdzv.Team(model, rdzv.Settings(steps=steps, run="it"), torch.device("cpu")) as team:
            team.work(job)
        assert sorted(newest(FOLDER.path)[0].unchanged) == ["model/narrow", "model/wide"]
    check_equal(newest(FOLDER.path)[1], train(4, folder="straight", width=1000))
