"""The hub, through its client."""

import json
import os
import re
import socket
from contextlib import suppress
from functools import partial
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdzv.base.errors import DiskError, RdzvError
from rdzv.base.identity import Identity, digest
from rdzv.client.hub import Hub
from rdzv.formats.checkpoint_dir import NAME_PATTERN, verify
from rdzv.formats.hub_messages import CHUNK_BYTES
from rdzv.formats.manifest import MODEL_FILE, STATE_FILE, Damaged, File, Manifest, Position, describe_pieces
from rdzv.formats.relay_frames import HEADER_BYTES, Header
from rdzv.membership.records import Member
from rdzv.server.hub.relay import add
from tests.harness.lab import ROOT
from tests.workload.checker import curves

pytest_plugins = ["tests.harness.serving"]


@pytest.fixture
def connect(lab, serve_here):
    serve_here()
    return lambda: Hub(access := lab.access(), access.endpoints[0])


def checkpoint(step, size=10, lr="1"):
    """Its manifest, and the function that reads its files."""
    contents = {name: os.urandom(size) for name in (MODEL_FILE, STATE_FILE)}
    files = {name: describe_pieces([content]) for name, content in contents.items()}
    manifest = Manifest(position=Position(step=step), identity=Identity(fixed={"lr": lr}), files=files)
    return manifest, lambda name, offset, size: contents[name][offset : offset + size]


def test_a_broken_upload_resumes_even_after_the_coordinator_restarts(connect, serve_here, tmp_path):
    manifest, read = checkpoint(5, size=2 * CHUNK_BYTES + 1)
    sent = []

    def counted(name, offset, size):
        sent.append(size)
        return read(name, offset, size)

    def after_chunk():
        if len(sent) == 2:
            raise InterruptedError
        return True

    with pytest.raises(InterruptedError):
        connect().upload("run", manifest, counted, 3, after_chunk)
    assert connect().newest("run") is None
    assert not connect().upload("run", manifest, counted, 3, after_chunk), "one sender at a time"
    serve_here()
    assert connect().upload("run", manifest, counted, 3, after_chunk)
    assert sum(sent) == sum(file.size for file in manifest.files.values())

    (copy := tmp_path / "copy").mkdir()
    for name in manifest.files:
        connect().download("run", connect().newest("run"), copy / name)
    verify(copy, manifest)


def test_the_hub_keeps_only_newer_whole_checkpoints_of_the_same_run(lab, connect, capsys):
    hub = connect()
    for step in (5, 9, 7):
        assert hub.upload("run", *checkpoint(step), 3, bool)
    with pytest.raises(RdzvError, match="lr: 2 here, 1 there"):
        hub.upload("run", *checkpoint(20, lr="2"), 3, bool)
    with pytest.raises(RdzvError, match="was altered"):
        hub.upload("run", checkpoint(21)[0], lambda *_: b"0123456789", 3, bool)
    checkpoints = lab.mac.run_folder() / "checkpoints"
    assert sorted(path.name for path in checkpoints.iterdir()) == ["step-00000005", "step-00000009"]

    (checkpoints / "step-00000009" / STATE_FILE).write_bytes(b"")
    assert hub.newest("run").position.step == 5
    assert "is damaged" in capsys.readouterr().err


def test_names_cannot_leave_the_runs_folder_and_web_pages_are_refused(lab, connect):
    for name in ("../escape", "a/b", "a\\b", "C:", "nul", ".hidden", "x" * 300):
        with pytest.raises(RdzvError, match="refused"):
            connect().upload(name, *checkpoint(1), 3, bool)
    assert not list((lab.mac.folder / "outputs/runs").iterdir())
    assert ask(lab.access(), "GET", "health").status == 200
    assert ask(lab.access(), "GET", "health", headers={"Origin": "null"}).status == 403


def ask(access, method, path, **options):
    return access.request(
        "the hub", Hub(access, access.endpoints[0]).endpoint, method, f"/v1/{path}", timeout=20, **options
    )


def test_what_is_too_large_is_refused_before_it_is_read(lab, connect):
    access = lab.access()
    for path, size in (("runs/run/records", 17 << 20), ("pairing", 5000)):
        assert ask(access, "POST", path, headers={"Content-Length": str(size), "Connection": "close"}).status == 413
    assert b"up to 64 workers" in ask(access, "GET", "relay/a/65/0").data
    manifest, read = checkpoint(1)
    files = dict.fromkeys(manifest.files, File(size=10**18, sha256="0" * 64))
    with pytest.raises(DiskError, match="MB free"):
        connect().upload("run", manifest.model_copy(update={"files": files}), read, 3, bool)
    many = {"worker": "a", "recipe": "a", "lines": [""] * 10_001}
    assert b"at most 10000" in ask(access, "POST", "runs/run/records", json=many).data


def test_names_from_the_network_stay_text(lab, connect):
    name = "../\x1b[2J\n\u202e"
    batch = {"worker": name, "recipe": "a", "points": [[name, 1, "<b>*x*</b>", 0]], "lines": [name]}
    assert ask(lab.access(), "POST", "runs/run/records", json=batch).status == 204
    (log,) = (lab.mac.run_folder() / "logs").iterdir()
    assert log.read_text() == "../\\x1b[2J\n\\u202e\n"
    assert curves(lab.mac.run_folder()) == {r"../\x1b[2J\n\u202e": [(1, "    <b>*x*</b>\n")]}
    assert Member(id="a", node="a", name=name, address="::1").name == r"../\x1b[2J\n\u202e"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)
SAMPLE = json.loads(next((ROOT / "tests/formats/1").rglob("manifest.json")).read_text())


@st.composite
def mutated(draw, value):
    """The value, with one part of it replaced."""
    if not (isinstance(value, dict | list) and value and draw(st.integers(0, 5))):
        return draw(JSON)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = draw(mutated(value[key]))
    return copy


@st.composite
def manifests(draw):
    """Mostly with a right checksum, so that the reader gets past it."""
    content = draw(mutated(SAMPLE))
    if isinstance(content, dict) and draw(st.integers(0, 5)):
        content["checksum"] = digest({k: v for k, v in content.items() if k not in ("checksum", "format_version")}, 64)
    return json.dumps(content)


@pytest.mark.slow
@settings(max_examples=400)
@given(manifests() | st.binary())
def test_a_manifest_is_whole_or_is_refused(text):
    try:
        manifest = Manifest.from_text(text)
    except (Damaged, RdzvError):
        return
    assert re.fullmatch(NAME_PATTERN, manifest.name)
    assert Manifest.from_text(manifest.to_text()).to_text() == manifest.to_text()


@given(
    st.binary(min_size=HEADER_BYTES, max_size=HEADER_BYTES)
    | st.builds(
        Header, st.sampled_from(["float32", "x"]), st.integers(-3, 3), st.integers(-3, 3), st.integers(0, 9)
    ).map(Header.pack)
)
def test_a_relay_header_is_sound_or_is_refused(data):
    with suppress(ValueError):
        header = Header.unpack(data, 2)
        assert any(map(header.gives, range(2)))
        assert len(add([bytes(header.size)] * 2, header.dtype)) == header.size
        assert header.pack() == data


@pytest.mark.slow
def test_no_request_breaks_the_hub_or_writes_outside_a_run(lab, connect, caplog):
    access, hub = lab.access(), connect()
    batch = {"worker": "a", "recipe": "a", "points": [["tag", 1, 0.5, 0.0], ["text", 2, "x", 0.0]], "lines": ["x"]}
    bodies = {
        "records": mutated(batch),
        "offers": st.builds(dict, manifest=manifests(), sender=st.just("s"), keep=st.just(1))
        | mutated({"manifest": "", "sender": "", "keep": 1}),
    }
    names = st.just("run") | st.text("./\\%:~a\0\n é", min_size=1, max_size=5).map(partial(quote, safe=""))
    requests = st.one_of(
        *(
            st.tuples(st.just("POST"), names.map(f"runs/{{}}/{path}".format), each.map(json.dumps))
            for path, each in bodies.items()
        ),
        st.tuples(st.just("POST"), st.just("pairing"), mutated({"public_key": "", "proof": "0" * 64}).map(json.dumps)),
        st.tuples(st.just("PUT"), names.map("runs/run/incoming/s/model.safetensors?offset={}".format), st.binary()),
        st.tuples(
            st.sampled_from(["GET", "POST"]),
            st.lists(names | st.sampled_from(["runs", "newest", "checkpoints", "relay"])).map("/".join),
            st.binary(),
        ),
    )
    outside = set(lab.folder.rglob("*"))

    @settings(max_examples=500)
    @given(requests)
    def answers(request):
        method, path, body = request
        assert ask(access, method, path, body=body).status < 500

    @settings(max_examples=50)
    @given(
        st.binary(),
        st.sampled_from(
            [b"", b"GET /", b"POST /v1/runs/a/records HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"]
        ),
    )
    def takes(garbage, opening):
        with access.tls_context().wrap_socket(
            socket.create_connection(hub.endpoint), server_hostname=access.server_name
        ) as connection:
            connection.sendall(opening + garbage + b"\r\n\r\n")

    answers()
    takes()
    assert hub.greet().healthy
    assert not [record for record in caplog.records if record.exc_info]
    written = [path for path in set(lab.folder.rglob("*")) - outside if "outputs/etcd" not in str(path)]
    assert written
    assert all(path.is_relative_to(lab.mac.folder / "outputs/runs") for path in written)
