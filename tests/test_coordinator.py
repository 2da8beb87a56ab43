"""`rdzv serve`, and how it gets etcd."""

import hashlib
import io
import os
import shutil
import socket
import subprocess
import sys
import tarfile
from contextlib import ExitStack

import pytest

from rdzv.base import downloads
from rdzv.base.addresses import parse_endpoints
from rdzv.base.errors import RdzvError, Unreachable
from rdzv.client.access import Access
from rdzv.client.etcd import Etcd
from rdzv.client.hub import Hub
from rdzv.server import etcd_binary
from tests.harness.lab import BIN, etcd_path, free_port
from tests.harness.processes import is_alive, until


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def client(lab, **credentials):
    return Etcd(Access(endpoints=parse_endpoints(lab.endpoint), **credentials))


def test_it_supervises_its_children_never_loads_torch_and_stops_them_on_ctrl_c(lab):
    caffeinate = program(lab.folder / "bin/caffeinate", 'echo "$@" > awake; exec sleep 600')
    environment = {"PATH": f"{caffeinate.parent}:{os.environ['PATH']}", "ETCD_NAME": "stray"}
    serve = lab.serve(f"--tensorboard-port={free_port()}", tensorboard=True, env=environment)
    assert Etcd(lab.access()).has_hub()
    until(lambda: (lab.mac.folder / "awake").exists(), "caffeinate")
    serve.expect("not with its lid closed")
    for name, word in (("etcd", "etcd"), ("TensorBoard", "tensorboard.main")):
        serve.children(word)[0].kill()
        serve.expect(f"{name} has stopped")
        until(lambda word=word: serve.children(word), f"a new {name}")
    if sys.platform == "linux":
        assert not [
            each.path for process in serve.family() for each in process.memory_maps() if "libtorch" in each.path
        ]
    serve.ctrl_c()
    assert "Traceback" not in serve.wait()
    assert not lab.survivors()


def test_it_outgrows_a_macs_limit_of_open_files(lab):
    serve = lab.mac.start(
        "sh",
        "-c",
        'ulimit -Sn 64; exec "$@"',
        "sh",
        BIN / "rdzv",
        "serve",
        f"--port={lab.port}",
        "--open",
        "--no-tensorboard",
    )
    serve.expect("torchrun --rdzv_backend")
    with ExitStack() as connections:
        for _ in range(100):
            connections.enter_context(socket.create_connection(("127.0.0.1", lab.port + 10)))
        assert Hub.beside(client(lab)).greet().healthy


def test_its_children_end_when_it_is_killed(lab):
    family = lab.serve().family()
    lab.coordinator.popen.kill()
    until(lambda: not any(map(is_alive, family)), "etcd to end")


@pytest.mark.slow
def test_it_prints_its_lan_address_and_compacts_etcd(lan):
    assert f"--rdzv_endpoint={lan.mac.address}:2379 " in lan.serve().output
    old_revision_is_gone = f"""
import time
from rdzv.client.etcd import *
from rdzv.client.pairing.discovery import *
etcd = Etcd(discover(given_access("{lan.endpoint}")))
while True:
    etcd.put("key", b"value")
    etcd._call("kv/range", {{"key": "a2V5", "revision": "2"}})
    time.sleep(1)
"""
    assert "has been compacted" in lan.machine("pc").python("-c", old_revision_is_gone).wait("failure")


@pytest.mark.parametrize("offset", [0, 10])
def test_a_port_in_use_is_named_with_its_holder(lab, offset):
    with socket.create_server(("127.0.0.1", lab.port + offset)):
        output = lab.mac.start(BIN / "rdzv", "serve", f"--port={lab.port}").wait(1)
    assert f"Port {lab.port + offset}," in output
    assert f"pid {os.getpid()}" in output
    assert "Traceback" not in output


def test_tensorboard_moves_aside_and_a_folder_has_one_coordinator(lab):
    with socket.create_server(("127.0.0.1", port := free_port())):
        assert f"Port {port} is in use by" in lab.serve(f"--tensorboard-port={port}", tensorboard=True).output
    assert "Another `rdzv serve`" in lab.mac.start(BIN / "rdzv", "serve", f"--port={free_port()}").wait(1)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "cannot be run"),
        ("echo hello", "is not etcd"),
        ("echo etcd Version: 3.3.1", "needs 3.4 or later"),
        ('[ "$1" = --version ] && echo etcd Version: 3.7.1 || echo "last flags: ${11} ${12}."', "retention=20s ."),
    ],
)
def test_a_bad_etcd_is_explained(lab, script, message):
    """The last one also shows that --open passes no v2 flag to an etcd without it."""
    path = program(lab.folder / "bin/etcd", script) if script else lab.folder / "missing"
    serve = lab.mac.start(BIN / "rdzv", "serve", f"--port={lab.port}", "--open", env={"RDZV_ETCD": path})
    assert message in serve.wait(1)
    assert "Traceback" not in serve.output
    assert not lab.survivors()


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """No etcd, Homebrew or apt. Gives a folder on the PATH."""
    if sys.platform == "win32":
        pytest.skip("the stand-ins are shell scripts")
    etcd_path()
    monkeypatch.delenv("RDZV_ETCD", raising=False)
    monkeypatch.setenv("RDZV_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(etcd_binary, "HOMEBREW_FOLDERS", [str(tmp_path / "brew")])
    monkeypatch.setattr(etcd_binary, "RELEASES_URL", tmp_path.as_uri())
    return tmp_path / "bin"


def test_etcd_comes_from_the_path_before_homebrew(bare_machine, tmp_path):
    is_quick = '[ "$HOMEBREW_NO_AUTO_UPDATE $*" = "1 install --force-bottle etcd" ]'
    program(tmp_path / "brew/brew", f"{is_quick} && /bin/ln -s {etcd_path()} {tmp_path}/brew/etcd")
    assert etcd_binary.find_etcd().path == tmp_path / "brew/etcd"
    on_path = program(bare_machine / "etcd", "echo etcd Version: 3.6.0")
    assert etcd_binary.find_etcd() == etcd_binary.EtcdBinary(on_path, (3, 6, 0))


@pytest.mark.skipif(sys.platform != "linux", reason="builds the archive that Linux gets")
def test_the_official_release_must_match_its_checksum(bare_machine, tmp_path):
    name = f"etcd-{etcd_binary.RELEASE}-linux-{etcd_binary._architecture()}"
    (release := tmp_path / etcd_binary.RELEASE).mkdir()
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1, dereference=True) as tar:
        tar.add(etcd_path(), f"{name}/etcd")
    (release / f"{name}.tar.gz").write_bytes(archive.getvalue())

    (release / "SHA256SUMS").write_text(f"{'0' * 64}  {name}.tar.gz\n")
    with pytest.raises(RdzvError, match=r"(?s)Found no etcd.*published checksum.*brew install etcd"):
        etcd_binary.find_etcd()
    (release / "SHA256SUMS").write_text(f"{hashlib.sha256(archive.getvalue()).hexdigest()}  {name}.tar.gz\n")
    assert etcd_binary.find_etcd().path.is_relative_to(tmp_path / "home")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("apt-get"), reason="needs Debian")
def test_the_debian_package_is_unpacked_even_without_a_package_index(tmp_path, monkeypatch):
    (tmp_path / "lists").mkdir()
    (tmp_path / "apt.conf").write_text(f'Dir::State::Lists "{tmp_path}/lists"; Dir::Cache "{tmp_path}";')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setenv("RDZV_HOME", str(tmp_path / "home"))
    assert etcd_binary._inspect(etcd_binary._from_debian()).version >= (3, 4)


def test_the_cache_fetches_once_verifies_and_mends(tmp_path, monkeypatch):
    monkeypatch.setenv("RDZV_HOME", str(tmp_path))
    calls, sha256 = [], hashlib.sha256(b"good").hexdigest()
    sources = [lambda: b"bad", lambda: calls.append(1) or b"good"]
    with pytest.raises(RdzvError, match="SHA-256"):
        downloads.cached("data", sources[0], sha256=sha256)
    for _ in range(2):
        path = downloads.cached("data", *sources, sha256=sha256)
    assert len(calls) == 1
    path.write_bytes(b"rot")
    assert downloads.cached("data", *sources, sha256=sha256).read_bytes() == b"good"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_an_etcd_with_the_users_own_certificates(lab):
    cert, key = str(lab.folder / "cert.pem"), str(lab.folder / "key.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=etcd -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    url = f"https://{lab.endpoint}"
    tls = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}", "--client-cert-auth"]
    lab.etcd_by_hand(f"--listen-client-urls={url}", f"--advertise-client-urls={url}", *tls).expect("serving client")
    assert not client(lab, protocol="https", cacert=cert, cert=cert, key=key).has_hub()
    with pytest.raises(Unreachable):
        client(lab, protocol="https", cacert=cert).has_hub()
    with pytest.raises(Unreachable, match="a TLS etcd of your own"):
        lab.access()
    conf = f"protocol=https,cacert={cert},cert={cert},key={key}"
    assert "with your own certificates" in lab.mac.rdzv("doctor", f"--rdzv-conf={conf}").wait()
    assert (
        "ran"
        in lab.machine("pc").torchrun("--no-python", "echo", "ran", nnodes=1, flags=[f"--rdzv_conf={conf}"]).wait()
    )
