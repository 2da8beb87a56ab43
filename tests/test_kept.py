"""`rdzv.keep_checkpoint` and `rdzv.last_checkpoint`, and what an ordinary script outlives with them."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import rdzv
from rdzv.base.identity import digest
from rdzv.base.paths import RunFolder, fit_for_a_run
from rdzv.base.timeouts import timeouts
from rdzv.formats.checkpoint_dir import CheckpointDir
from rdzv.formats.manifest import Damaged, Manifest
from rdzv.integrations import kept
from rdzv.membership.records import Generation, View
from rdzv.server.hub import upload_slot
from rdzv.tools.export import export
from rdzv.torchrun import lost_peers
from rdzv.torchrun.courier import Courier
from tests.harness.lab import ROOT
from tests.harness.processes import until
from tests.in_process.hub import ThreadHub

FILES = {"weights.bin": b"\x80\x04not for us to open", "empty": b"", "deep/.metadata": b"x", "deep/twin": b"x"}


def write(folder, **changes):
    for name, content in (FILES | changes).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["fit.py"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    kept._keeping.cache_clear()
    with mock.patch.dict(os.environ):
        yield
    kept._keeping.cache_clear()


@pytest.fixture
def restart(tmp_path, monkeypatch):
    monkeypatch.setenv("RDZV_HOME", str(tmp_path / "home"))
    return kept._keeping.cache_clear


@pytest.fixture
def hub(tmp_path, monkeypatch, restart):
    """`hub.start(name)` does on that PC what its torchrun does at a start."""
    hub, couriers = ThreadHub(tmp_path / "mac"), []

    def start(name, script="1"):
        hub.route = hub.new_route()
        couriers.append(courier := Courier(hub.route.client, RunFolder(tmp_path / name, "fit")))
        courier.tell_workers(courier.newest(check=lambda: None), script)
        restart()
        return courier

    hub.start = start
    monkeypatch.setattr(kept, "find_hub", lambda: hub.route.client)
    yield hub
    for courier in couriers:
        courier.close()
    hub.close()


def test_without_a_launcher_the_newest_whole_one_comes_back(tmp_path, restart):
    assert rdzv.last_checkpoint() is None
    for content in (b"1", b"2", b"3"):
        (tmp_path / "last.ckpt").write_bytes(content)
        rdzv.keep_checkpoint("last.ckpt")
    assert rdzv.last_checkpoint() is None, "it stays that of the start"
    next(path for path in Path("outputs").rglob("*.safetensors") if path.read_bytes() == b"3").write_bytes(b"?")
    restart()
    path = rdzv.last_checkpoint()
    assert (path.name, path.read_bytes()) == ("last.ckpt", b"2")
    path.write_bytes(b"the script's own doing")
    assert rdzv.last_checkpoint().read_bytes() == b"2"
    assert [path.name for path in Path("outputs/runs").iterdir()] == ["fit-local"]


def test_a_folder_reaches_an_empty_pc_and_the_macs_export(tmp_path, hub):
    first = hub.start("a")
    for number in range(5):
        rdzv.keep_checkpoint(folder := write(tmp_path / f"step {number}", step=b"%d" % number))
        shutil.rmtree(folder)
    first.deliver(give_up=bool)
    hub.start("b")
    last = rdzv.last_checkpoint()
    assert (last.name, read(last)) == ("step 4", FILES | {"step": b"4"})
    export(RunFolder(tmp_path / "mac", "fit"), tmp_path / "exported")
    assert read(tmp_path / "exported/step 4") == read(last)
    with pytest.raises(rdzv.RdzvError, match="Name a folder"):
        export(RunFolder(tmp_path / "mac", "fit"), tmp_path / "w.safetensors")


def test_one_that_could_not_be_delivered_is_at_the_next_start_and_only_rank_0_counts(tmp_path, hub, capsys):
    courier = hub.start("a")
    hub.route.disconnect()
    rdzv.keep_checkpoint(write(tmp_path / "state"))
    os.environ["RANK"] = "1"
    rdzv.keep_checkpoint(write(tmp_path / "state", part=b"of rank 1"))
    courier.close()
    assert "The same command on this PC delivers it" in capsys.readouterr().err
    hub.start("a"), hub.start("b", script="2")
    assert read(rdzv.last_checkpoint()) == FILES
    assert "Warning: another script wrote that checkpoint" in capsys.readouterr().err


def test_a_full_disk_on_the_mac_does_not_keep_the_script_from_starting(tmp_path, hub, monkeypatch, capsys):
    monkeypatch.setattr(timeouts, "leaver_upload", 0)
    monkeypatch.setattr(upload_slot.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    hub.start("a")
    rdzv.keep_checkpoint(write(tmp_path / "state"))
    hub.start("a")
    assert rdzv.last_checkpoint() is None
    assert re.search("going on without this PC's last checkpoint.*MB free", capsys.readouterr().err)


def test_mistakes_are_named(tmp_path, restart):
    with pytest.raises(rdzv.RdzvError, match=r"There is no file in .*nothing"):
        rdzv.keep_checkpoint("nothing")
    restart()
    os.environ["WORLD_SIZE"] = "2"
    with pytest.raises(rdzv.RdzvError, match="only with `make etcd`"):
        rdzv.last_checkpoint()


@pytest.mark.parametrize("name", ["", "-c", ".hidden", "aux", "con.py"])
def test_any_script_has_a_name_for_its_run(tmp_path, name):
    assert RunFolder(tmp_path, fit_for_a_run(name)).path.parent == tmp_path / "runs"


def test_format_5_stays_readable(tmp_path):
    stored = ROOT / "tests/formats/5"
    export(RunFolder(stored, "fit-local"), tmp_path)
    assert read(tmp_path / "state") == {"epochs": b"3", "deep/empty": b""}
    stopped = Manifest.from_text((stored / "stopped.json").read_text())
    assert (stopped.name, stopped.has_stopped_early) == ("step-00000002-stopped", True)


def test_a_manifest_cannot_lead_out_of_its_folder(tmp_path):
    rdzv.keep_checkpoint(write(tmp_path / "state"))
    content = json.loads(next(Path("outputs").rglob("manifest.json")).read_text().replace("state/empty", "../empty"))
    assert content.pop("format_version") == 5 and content.pop("checksum")
    with pytest.raises(Damaged):
        Manifest.from_text(json.dumps({"format_version": 5, "checksum": digest(content, 64), **content}))


@pytest.mark.parametrize(
    ("cause", "members", "state", "is_free"),
    [
        ("RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer", "a", "open", True),
        ("Worker 0 was killed by SIGABRT", "ab", "broken", True),
        (None, "a", "open", True),
        ("RuntimeError: Connection reset by peer", "ab", "open", False),
        ("KeyError: 'label'", "a", "broken", False),
    ],
)
def test_a_crash_is_free_only_if_it_looks_like_a_lost_peer_and_etcd_agrees(monkeypatch, cause, members, state, is_free):
    monkeypatch.setattr(lost_peers, "SLACK_SECONDS", 0)
    generation = Generation(id="1", parent=None, members=("a", "b"))
    view = View(dict.fromkeys(members), generation.model_copy(update={"state": state}))
    session = SimpleNamespace(generation=generation, view=view, troubled_seconds=0, mirror=mock.Mock())
    assert lost_peers.follows_other_fault(session, cause, lease_seconds=0.2) == is_free


@pytest.mark.slow
@pytest.mark.parametrize(("library", "fault"), [("lightning", "cable"), ("accelerate", "kill")])
def test_an_example_loses_rank_0_for_good_and_resumes_with_no_restart_to_spend(lan, library, fault):
    lan.serve()
    a, b = lan.machine("a"), lan.machine("b")
    script = ROOT / f"examples/with_{library}.py", 100_000
    first = a.torchrun(*script, nnodes=2)  # its minimum holds while it is there
    first.expect("Waiting for more nodes")
    second = b.torchrun(*script, flags=["--node_rank=1"])
    on_mac = CheckpointDir(RunFolder(lan.mac.folder / "outputs", f"with_{library}").checkpoints, pytest.fail)
    second.expect("Epoch 2 on 2")
    until(lambda: any(each.position.step > 1 for each in on_mac.manifests()), "a checkpoint on the Mac")
    a.port.pull_cable() if fault == "cable" else first.kill()
    second.expect(r"Starting as node 0 of 1")
    first.kill()
    resumed = int(second.expect(r"Epoch (\d+) on 1")[1])
    assert 2 < resumed <= 2 + max(map(int, re.findall(r"Epoch (\d+) on 2", second.output)))
    until(lambda: any(each.position.step > resumed for each in on_mac.manifests()), "the new rank 0's checkpoint")
