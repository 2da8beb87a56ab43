"""The hub of a real `rdzv serve`, through its client."""

import os
import time

import pytest
import urllib3

from rdzv.access import Access
from rdzv.addresses import parse_endpoints
from rdzv.checkpoint.manifest import MODEL_FILE, STATE_FILE, File, Manifest, Position
from rdzv.checkpoint.shelf import verify
from rdzv.errors import RdzvError
from rdzv.files import sha256_of
from rdzv.hub.client import Hub
from rdzv.hub.messages import CHUNK_BYTES
from rdzv.identity import Identity


@pytest.fixture
def connect(lab):
    lab.serve()
    endpoints = parse_endpoints(lab.endpoint)
    return lambda: Hub(Access(endpoints=endpoints), endpoints[0])


def checkpoint(tmp_path, step, size=10, lr="1"):
    folder = tmp_path / f"made-{time.time_ns()}"
    folder.mkdir()
    for name in (MODEL_FILE, STATE_FILE):
        (folder / name).write_bytes(os.urandom(size))
    files = {path.name: File(size=size, sha256=sha256_of(path)) for path in folder.iterdir()}
    return Manifest(position=Position(step=step), identity=Identity(fixed={"lr": lr}), files=files), folder


def test_a_broken_upload_resumes_even_after_the_coordinator_restarts(lab, connect, tmp_path):
    manifest, folder = checkpoint(tmp_path, 5, size=2 * CHUNK_BYTES + 1)
    chunks = []

    def after_chunk():
        chunks.append(None)
        if len(chunks) == 2:
            raise InterruptedError
        return True

    with pytest.raises(InterruptedError):
        connect().upload("run", manifest, folder, 3, after_chunk)
    assert connect().newest("run") is None
    assert not connect().upload("run", manifest, folder, 3, after_chunk), "one sender at a time"
    lab.coordinator.kill()
    lab.serve()
    assert connect().upload("run", manifest, folder, 3, after_chunk)
    assert len(chunks) == 6

    (copy := tmp_path / "copy").mkdir()
    connect().download("run", connect().newest("run"), copy)
    verify(copy, manifest)


def test_the_hub_keeps_one_whole_line_of_checkpoints(lab, connect, tmp_path, capsys):
    hub = connect()
    for step in (5, 9, 7):
        assert hub.upload("run", *checkpoint(tmp_path, step), 3, bool)
    with pytest.raises(RdzvError, match="lr: 2 here, 1 there"):
        hub.upload("run", *checkpoint(tmp_path, 20, lr="2"), 3, bool)
    manifest, folder = checkpoint(tmp_path, 21)
    (folder / MODEL_FILE).write_bytes(b"0123456789")
    with pytest.raises(RdzvError, match="was altered"):
        hub.upload("run", manifest, folder, 3, bool)
    shelf = lab.mac.run_folder() / "checkpoints"
    assert sorted(path.name for path in shelf.iterdir()) == ["step-00000005", "step-00000009"]

    (shelf / "step-00000009" / STATE_FILE).write_bytes(b"")
    assert hub.newest("run").position.step == 5
    assert "is damaged" in capsys.readouterr().err


def test_names_cannot_leave_the_runs_folder_and_web_pages_are_refused(lab, connect, tmp_path):
    for name in ("../escape", "a/b", "a\\b", "C:", "nul", ".hidden", "x" * 300):
        with pytest.raises(RdzvError, match="refused"):
            connect().upload(name, *checkpoint(tmp_path, 1), 3, bool)
    assert not list((lab.mac.folder / "outputs/runs").iterdir())
    url = f"http://127.0.0.1:{lab.port + 10}/v1"
    assert urllib3.request("GET", f"{url}/health").status == 200
    assert urllib3.request("GET", f"{url}/health", headers={"Origin": "null"}).status == 403
    assert urllib3.request("POST", f"{url}/runs/run/records", body=b"{").status == 400
