"""Checkpoints on one machine: what they hold, and what damage costs."""

import json
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import rdzv
from rdzv.base.identity import Identity
from rdzv.base.paths import RunFolder
from rdzv.formats.manifest import Damaged, Manifest, Position
from rdzv.formats.snapshot import Snapshot
from rdzv.tools.export import export
from rdzv.worker.checkpoints.manager import CheckpointManager
from rdzv.worker.checkpoints.state import State
from tests.harness.disks import Disk
from tests.harness.lab import MAIN
from tests.harness.lan import can_make_namespaces
from tests.workload.checker import check, curves, newest
from tests.workload.job import Job

JOB = Job(schedule="constant", eval_every=10)
RUN = Path("outputs/runs/mine")


def names():
    return sorted(path.name for path in (RUN / "checkpoints").glob("step-*"))


def test_a_finished_run_says_so_and_more_steps_extend_it_on_the_new_schedule(train_here):
    train_here(*Job(steps=20).overrides(), "run=mine")
    assert "already finished" in train_here(*Job(steps=20).overrides(), "run=mine")
    assert "already finished" in train_here(*Job(steps=10).overrides(), "run=mine")
    longer = Job(steps=40)
    assert "Resuming from step 20" in train_here(*longer.overrides(), "run=mine")
    rates = curves(RUN)["train/lr"]
    assert [step for step, _ in rates] == list(range(1, 41))
    assert [rate for _, rate in rates[20:]] == pytest.approx([0.003 * longer.factor(s) for s in range(21, 41)])


def test_without_a_name_the_settings_choose_the_run(train_here):
    job = Job(steps=2)
    train_here(*job.overrides(), "optimizer.weight_decay=0.0")
    train_here(*job.but(steps=3, micro_batch=7).overrides(), "optimizer.weight_decay=0", "checkpoint.keep=1")
    assert len(list(RUN.parent.iterdir())) == 1
    train_here(*job.overrides(), "optimizer.weight_decay=0.0", "optimizer.lr=0.1")
    assert len(list(RUN.parent.iterdir())) == 2


def test_changed_code_only_warns_on_a_resume(train_here, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_helper.py").write_text("VALUE = 1")
    __import__("my_helper")
    train_here(*Job(steps=2).overrides())
    Path("my_helper.py").write_text("VALUE = 2")
    output = train_here(*Job(steps=4).overrides())
    assert "the code has changed since that checkpoint: my_helper" in output
    assert "has finished, at step 4" in output


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "state.safetensors").write_bytes(b"short"),
        lambda folder: flip_a_byte(folder / "model.safetensors"),
        lambda folder: (folder / "model.safetensors").unlink(),
        lambda folder: (folder / "manifest.json").unlink(),
        lambda folder: (m := folder / "manifest.json").write_text(m.read_text().replace("0.003", "0.004")),
    ],
    ids=["truncated", "altered", "file missing", "manifest missing", "manifest altered"],
)
def test_damage_falls_back_to_the_checkpoint_before(train_here, damage):
    train_here(*JOB.but(steps=20).overrides(), "run=mine")
    train_here(*JOB.overrides(), "run=mine")
    damage(RUN / "checkpoints/step-00000030-evaluated")
    output = train_here(*JOB.overrides(), "run=mine")
    assert "is damaged" in output
    assert "Resuming from step 20" in output
    check(RUN, JOB)


@pytest.mark.slow
@pytest.mark.skipif(not can_make_namespaces(), reason="needs root, to mount a small disk")
def test_a_full_disk_keeps_the_last_checkpoint_and_the_run_ends_when_there_is_room(lab, train_here):
    pc = lab.machine("pc")
    with closing(Disk(pc)) as disk:
        train_here(*JOB.but(steps=10).overrides(), "run=mine", f"output_dir={disk.outputs}")
        disk.fill()
        process = pc.python(MAIN, *JOB.overrides(), "run=mine")
        process.expect("Step 30 is not safe yet. Could not save step 30")
        assert newest(pc.run_folder("mine"))[0].position.step == 10
        disk.make_room()
        assert "Traceback" not in process.wait()
    check(pc.run_folder(), JOB)


def test_the_last_few_and_the_best_are_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps, loss in enumerate([3.0, 1.0, 2.0, float("nan"), 4.0], start=1):
        settings = rdzv.Settings(steps=steps, run="mine", evaluate_every=1, checkpoint_keep=2)
        with rdzv.Replica({"model": nn.Linear(1, 1)}, settings) as replica:
            for step in replica.steps():
                step.measure({"loss": loss} if step.is_evaluation else {})
                step.commit()
    assert names() == [f"step-0000000{step}-evaluated" for step in (2, 4, 5)]


def test_a_snapshot_restores_everything_without_pickle(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 2, 5])

    def state_of(parts):
        return State(dict(zip(["model", "optimizer", "scheduler"], parts, strict=True)))

    old, new = build(), build()
    old[0](torch.randn(4, 3)).square().sum().backward()
    old[1].step()
    old[2].step()
    assert state_of(new).capture().fingerprint() != state_of(old).capture().fingerprint()
    state_of(old).capture().copied_to_host().write(tmp_path)
    state_of(new).restore(Snapshot.read({path.name: path for path in tmp_path.iterdir()}, {}))
    assert state_of(new).capture().fingerprint() == state_of(old).capture().fingerprint()
    assert new[2].state_dict() == old[2].state_dict()
    torch.testing.assert_close(new[0].state_dict(), old[0].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(new[1].state_dict()["state"], old[1].state_dict()["state"], rtol=0, atol=0)


def test_state_that_needs_pickle_is_refused_at_the_start():
    class Odd:
        def state_dict(self):
            return {"where": Path()}

    with pytest.raises(rdzv.RdzvError, match=r"odd/where is a \w*Path"):
        rdzv.Replica({"model": nn.Linear(1, 1), "odd": Odd()}, rdzv.Settings(steps=1))


def test_format_1_still_opens(train_here):
    shutil.copytree(Path(__file__).parent / "formats/1", RUN / "checkpoints")
    assert "Resuming from step 10" in train_here(*JOB.overrides(), "run=mine")
    torch.testing.assert_close(newest(RUN)[1], dict(JOB.plain_result().weights), rtol=0, atol=1e-5)


def test_a_whole_checkpoint_replaces_the_older_parts_of_another_parallel_mode(tmp_path):
    folder = RunFolder(tmp_path, "run")
    shutil.copytree(Path(__file__).parent / "formats/2", folder.parts)  # of step 2
    for step, parts_left in [(1, 2), (3, 0)]:
        with closing(CheckpointManager(folder, None, Identity(), keep=1)) as manager:
            manager.save(State({"model": nn.Linear(1, 1)}).capture(), Position(step=step))
        assert len(list(folder.parts.glob("*/step-*"))) == parts_left


def test_a_newer_format_asks_for_an_update_and_is_left_alone(train_here):
    train_here(*JOB.but(steps=10).overrides(), "run=mine")
    path = RUN / "checkpoints/step-00000010-evaluated/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(rdzv.RdzvError, match="Update rdzv"):
        train_here(*JOB.overrides(), "run=mine")
    assert path.exists()


@given(st.binary() | st.recursive(st.none() | st.text(), lambda x: st.dictionaries(st.text(), x)).map(json.dumps))
def test_nonsense_is_a_damaged_manifest(text):
    with pytest.raises(Damaged):
        Manifest.from_text(text)


def test_export_names_the_runs_that_exist(train_here):
    train_here(*Job(steps=1).overrides(), "run=mine")
    with pytest.raises(rdzv.RdzvError, match="These runs have one: mine"):
        export(RunFolder(Path("outputs"), "yours"), Path("w.safetensors"))
    with pytest.raises(rdzv.RdzvError, match=r"name the file w\.safetensors"):
        export(RunFolder(Path("outputs"), "mine"), Path("w.pt"))


def test_a_checkpoint_goes_to_the_hub_only_after_its_metrics(tmp_path):
    answers, uploaded_after = [True, False, False, True], []
    hub = SimpleNamespace(upload=lambda *_, **__: uploaded_after.append(list(answers)) or True)
    manager = CheckpointManager(
        RunFolder(tmp_path, "run"), hub, Identity(), keep=1, send_metrics=lambda _: answers.pop(0)
    )
    manager.save(State({"model": torch.nn.Linear(1, 1)}).capture(), Position(step=1))
    assert manager.wait_until_delivered(60)
    manager.close()
    assert uploaded_after == [[]]
