"""Nothing is reported safe until it is: slow uploads, and disks that are full, read-only or failing."""

import errno
import json
import re
import shutil
import signal
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open

import rdzv
from rdzv.base import console
from rdzv.base.errors import DiskError, Unreachable
from rdzv.base.identity import Identity
from rdzv.base.paths import RunFolder
from rdzv.base.timeouts import timeouts
from rdzv.client.hub import Hub
from rdzv.formats import checkpoint_dir
from rdzv.formats.manifest import MODEL_FILE, STATE_FILE, Monitor, Position
from rdzv.formats.snapshot import Snapshot
from rdzv.formats.tensor_file import read_pieces
from rdzv.health.pulse import Pulse
from rdzv.server.hub import upload_slot
from rdzv.worker.checkpoints.manager import CheckpointManager
from rdzv.worker.checkpoints.state import State
from tests.harness.disks import Disk
from tests.harness.lab import BIN
from tests.harness.lan import can_make_namespaces
from tests.harness.processes import is_alive, until
from tests.workload.checker import check, newest
from tests.workload.job import Job, arm, commits, full_speed, trains
from tests.workload.run import saved_step

RUN = Path("outputs/runs/mine")


@pytest.fixture
def disk_of():
    if not can_make_namespaces():
        pytest.skip("needs root on Linux, to mount a small disk")
    with ExitStack() as disks:
        yield lambda machine: disks.enter_context(closing(Disk(machine)))


@pytest.fixture
def hub(lab):
    lab.serve()
    return Hub(access := lab.access(), access.endpoints[0])


def weights(value, size=100_000):
    return State({"model": torch.nn.ParameterList([torch.full([size], float(value))])}).capture()


def steps_on(lab):
    return sorted(int(path.name[5:13]) for path in lab.mac.run_folder().glob("checkpoints/step-*"))


def full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("link_breaks", [False, True])
def test_an_upload_that_has_begun_finishes_though_pruned_and_then_the_newest_goes(lab, hub, tmp_path, link_breaks):
    request, has_begun, may_go_on = hub._request, threading.Event(), threading.Event()

    def slow_link(method, *arguments, **options):
        if method == "PUT" and not has_begun.is_set():
            has_begun.set()
            may_go_on.wait()
            if link_breaks:
                raise Unreachable("the Wi-Fi dropped")
        return request(method, *arguments, **options)

    hub._request = slow_link
    with closing(CheckpointManager(RunFolder(tmp_path, "run"), hub, Identity(), keep=2)) as manager:
        for step in range(1, 6):
            manager.save(weights(step), Position(step=step))
            assert has_begun.wait(60)
        manager.finish_writing()
        assert not list(tmp_path.glob("runs/run/checkpoints/step-00000001"))
        may_go_on.set()
        assert manager.wait_until_delivered(60)
    assert steps_on(lab) == [1, 5]


def test_chunks_shrink_on_a_slow_link_so_that_a_sender_keeps_its_turn(hub, tmp_path, monkeypatch):
    request, clock, times = hub._request, [0.0], []

    def link(method, *arguments, **options):
        if method == "PUT":
            times.append(len(options["body"]) / (1e9 if len(times) < 3 else 4e5))
            clock[0] += times[-1]
        return request(method, *arguments, **options)

    hub._request = link
    monkeypatch.setattr("rdzv.client.hub.time", SimpleNamespace(monotonic=lambda: clock[0], sleep=lambda _: None))
    with closing(CheckpointManager(RunFolder(tmp_path, "run"), hub, Identity(), keep=1)) as manager:
        manager.save(weights(1, size=5_000_000), Position(step=1))
        assert manager.wait_until_delivered(60)
    assert 2 * max(times) < timeouts.upload_claim


def test_a_sender_that_only_offers_loses_its_turn(tmp_path, monkeypatch):
    with closing(CheckpointManager(RunFolder(tmp_path, "run"), None, Identity(), keep=1)) as manager:
        manager.save(weights(1), Position(step=1))
    manifest, receiver = (
        manager.find().manifest,
        upload_slot.UploadSlot(checkpoint_dir.CheckpointDir(tmp_path / "hub", print), print),
    )
    answers = []
    for second, sender in [(0, "stuck"), (6, "stuck"), (7, "other"), (11, "stuck"), (12, "other")]:
        monkeypatch.setattr(upload_slot, "time", SimpleNamespace(monotonic=lambda second=second: second))
        answers.append(receiver.consider(manifest, sender, 1).state)
    assert answers == ["send", "send", "busy", "send", "send"]


def test_a_state_in_memory_reads_as_the_files_that_it_would_have_made(tmp_path):
    tensors = {
        "model/flag": torch.tensor([True, False, True]),
        "model/half": torch.randn(3, 5).bfloat16(),
        "model/turned": torch.randn(4, 3).double().t(),
        "optimizer/step": torch.tensor(7),
        "optimizer/none": torch.empty(0, 2),
    }
    files = Snapshot(tensors, {"any": "tree"}).copied_to_host().as_files()
    for name, pieces in files.items():
        size = sum(map(len, pieces))
        (tmp_path / name).write_bytes(b"".join(read_pieces(pieces, offset, 7) for offset in range(0, size, 7)))
    for copy in (
        Snapshot.read({name: tmp_path / name for name in files}, {}),
        Snapshot.read({name: (tmp_path / name).read_bytes() for name in files}, {}),
    ):
        torch.testing.assert_close(dict(copy.tensors), tensors, rtol=0, atol=0)
        assert copy.tree == {"any": "tree"}
    with safe_open(tmp_path / MODEL_FILE, "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_a_refused_checkpoint_is_a_failure_but_a_damaged_older_one_holds_nothing_up(lab, hub, tmp_path, capsys):
    folder = RunFolder(tmp_path, "run")
    with closing(CheckpointManager(folder, None, Identity(), keep=2)) as manager:
        manager.save(weights(1), Position(step=1).after_evaluation({"loss": 0.5}, Monitor()))
        manager.save(weights(2), Position(step=2, best_loss=0.5))
    (folder.checkpoints / "step-00000001-evaluated" / STATE_FILE).write_bytes(b"")
    with closing(CheckpointManager(folder, hub, Identity(), keep=2)) as manager:
        manager.find()
        assert manager.wait_until_delivered(60) and not manager.failure
    assert steps_on(lab) == [2]
    assert "An older checkpoint in" in capsys.readouterr().err

    with closing(
        CheckpointManager(RunFolder(tmp_path / "other", "run"), hub, Identity(fixed={"lr": "2"}), keep=2)
    ) as manager:
        manager.save(weights(3), Position(step=3))
        assert manager.wait_until_delivered(60)
        assert "other settings" in manager.failure


@pytest.mark.parametrize("what", ["sha256_of", "_read_manifest"])
def test_an_error_in_reading_is_no_damage(train_here, monkeypatch, what):
    job = Job(steps=4, schedule="constant")
    train_here(*job.but(steps=2).overrides(), "run=mine")
    read, errors = getattr(checkpoint_dir, what), [OSError(errno.EIO, "Input/output error")] * 4

    def failing(path, **options):
        if errors:
            raise errors.pop()
        return read(path, **options)

    monkeypatch.setattr(checkpoint_dir, what, failing)
    monkeypatch.setattr(timeouts, "read_retries", (0, 0, 0))
    with pytest.raises(DiskError, match=r"step-00000002-evaluated: Input/output error\. It is left as it is"):
        train_here(*job.overrides(), "run=mine")
    assert "Resuming from step 2" in train_here(*job.overrides(), "run=mine")
    assert not list(RUN.glob("checkpoints/damaged*"))


def one_step(kind, interrupt=False):
    model, settings = torch.nn.Linear(1, 1), rdzv.Settings(steps=1 + interrupt, run="mine")

    def loop(steps):
        for step in steps:
            step.backward(model(torch.ones(1)).sum())
            if interrupt:
                signal.raise_signal(signal.SIGINT)
            step.commit()

    if kind == "Replica":
        with rdzv.Replica({"model": model}, settings) as replica:
            loop(replica.steps())
    else:
        with rdzv.Team(model, settings, torch.device("cpu")) as team:
            team.work(lambda team: loop(team.steps({"model": model})))


@pytest.mark.parametrize("kind", ["Replica", "Team"])
@pytest.mark.parametrize("interrupt", [False, True])
def test_a_save_that_fails_in_an_unexpected_way_fails_the_run(tmp_path, monkeypatch, capsys, kind, interrupt):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Snapshot, "write", lambda *_: {}["odd type"])
    with pytest.raises(rdzv.RdzvError, match=r"(?i)could not (be )?save"):
        one_step(kind, interrupt)
    output = capsys.readouterr().err
    assert re.search(r"Could not save step 1 in .*KeyError\('odd type'\)", output)
    assert not re.search("is saved|has finished", output)


@pytest.mark.parametrize("kind", ["Replica", "Team"])
@pytest.mark.parametrize("interrupt", [False, True])
def test_without_a_coordinator_the_last_save_waits_for_room(tmp_path, monkeypatch, capsys, kind, interrupt):
    monkeypatch.chdir(tmp_path)
    write = Snapshot.write
    monkeypatch.setattr(
        Snapshot,
        "write",
        lambda *given: (write if "Step 1 is not safe yet" in console.present_wait() else full)(*given),
    )
    monkeypatch.setattr(console.current_console.get(), "latest_wait", ("", 0))
    monkeypatch.setattr(console.current_console.get(), "warned_at", {})
    with pytest.raises(SystemExit) if interrupt else ExitStack():
        one_step(kind, interrupt)
    assert newest(RUN)[0].position.step == 1
    ending = "is saved at step 1" if interrupt else "has finished"
    output = capsys.readouterr().err
    assert re.search(f"(?s)Could not save step 1 .*No space left.*stays in memory.*works again.*{ending}", output)
    assert ("It is lost at a second Ctrl-C" in output) == interrupt


def test_torchrun_times_no_worker_whose_run_has_finished(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rdzv.Replica({"model": torch.nn.Linear(1, 1)}, rdzv.Settings(steps=1)) as replica:
        replica._watchdog.share(pulse := Pulse(), "id")
        for step in replica.steps():
            step.commit()
            assert pulse.pid
        assert not pulse.pid


def test_serve_says_that_its_disk_is_full_and_starts_etcd_again_when_there_is_room(lab, disk_of):
    disk = disk_of(lab.mac)
    serve = lab.serve()
    (etcd,) = serve.children("etcd")
    serve.freeze()  # so that the room which etcd's data took is gone too
    etcd.kill()
    until(lambda: not is_alive(etcd), "etcd to end")
    shutil.rmtree(disk.outputs / "etcd")
    disk.fill()
    serve.thaw()
    serve.expect("etcd has stopped. The disk of .* is full")
    disk.make_room()
    serve.expect("etcd has stopped. Starting it again")
    lab.mac.rdzv("status", "--watch").expect("No run is live")

    serve.ctrl_c()
    assert "Traceback" not in serve.wait()
    shutil.rmtree(disk.outputs / "etcd")
    (disk.outputs / "large").write_bytes(bytes(200 << 20))
    assert "etcd needs 140 MB free" in lab.mac.start(BIN / "rdzv", "serve", f"--port={lab.port}").wait(1)


@pytest.mark.slow
def test_a_full_node_hands_over_to_a_full_spare_which_waits_for_a_read_only_coordinator(lan, disk_of):
    def export():
        return lan.mac.start(BIN / "rdzv", "export", "it", "weights.safetensors").wait()

    job, pc, spare = Job(steps=400, eval_every=400, global_batch=5), lan.machine("pc"), lan.machine("spare")
    mac_disk, pc_disk, spare_disk = map(disk_of, (lan.mac, pc, spare))
    lan.serve()
    node = job.start(pc, pace=0.5, nnodes=1, flags=["--rdzv_id=it"])
    trains(pc)
    first, node = node, job.start(spare, pace=0.5, nnodes=1, flags=["--rdzv_id=it"])
    node.expect("(?s)Run it: 400 steps.*Waiting as a spare")
    pc_disk.fill()
    spare_disk.fill()
    lan.mac.rdzv("stop", "it", "--node=pc").wait()
    assert "Could not save" in first.wait()
    stopped_at = commits(pc)[-1].step
    assert (saved_step(pc), saved_step(lan.mac)) == (0, stopped_at)

    mac_disk.make_read_only()
    full_speed(spare)
    node.expect("Step 400 is not safe yet. The coordinator cannot write to .*Read-only file system")
    assert f"Resuming from step {stopped_at}" in node.output and "has finished" not in node.output
    assert lan.coordinator.count("cannot write to") >= 1
    until(lambda: "the run got further, to step 400" in export(), "export's warning")
    mac_disk.make_writable()
    assert "has finished" in node.wait()
    check(lan.mac.run_folder(), job)


@pytest.mark.slow
def test_a_spare_waits_for_the_last_step_of_a_node_that_left_without_notice(lan):
    job, pc, spare = Job(steps=100, eval_every=100, ballast=250_000), lan.machine("pc"), lan.machine("spare")
    lan.serve()
    node = job.start(pc, pace=0.5, nnodes=1, flags=["--max-restarts=0"])
    trains(pc)
    heir = job.start(spare, nnodes=1)
    heir.expect("(?s)100 steps.*Waiting as a spare")
    pc.port.limit("1mbit")
    arm(pc, "raise")
    heir.expect("Waiting for step|Resuming|has finished")
    pc.port.limit("1gbit")
    node.wait(1)
    heir.wait()
    assert commits(spare)[0].step == commits(pc)[-1].step + 1
    check(lan.mac.run_folder(), job)


@pytest.mark.slow
def test_a_slow_link_delivers_checkpoints_and_a_stop_fails_while_its_step_is_only_on_a_pc(lan):
    pc, job = lan.machine("attic"), Job(steps=100_000, eval_every=100_000, ballast=250_000)
    pc.port.limit("4mbit")
    lan.serve()
    node = job.start(pc, "checkpoint.every_seconds=0.5", "checkpoint.keep=1", pace=0.2, nnodes=1)
    until(lambda: saved_step(lan.mac), "a checkpoint on the coordinator")
    (run,) = json.loads(lan.mac.rdzv("status", "--json").wait())["runs"]
    assert run["steps_behind"] == run["step"] - run["checkpoint"] > 0

    pc.port.limit("500kbit")
    stop = lan.mac.rdzv("stop", run["name"])
    stop.expect(r"attic: Step \d+ is not safe yet")
    pc.port.pull_cable()
    stopped_at = commits(pc)[-1].step
    assert f"stopped at step {stopped_at}, which is only on attic" in stop.wait(1)
    assert "Stopped" not in stop.output and node.running
    pc.port.limit("1gbit")
    pc.port.plug_cable()
    assert f"is saved at step {stopped_at}" in node.wait()
    assert saved_step(lan.mac) == stopped_at
    assert "Warning" not in lan.mac.start(BIN / "rdzv", "export", run["name"], "weights.safetensors").wait()
