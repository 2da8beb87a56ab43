"""`rdzv serve`, and how it gets etcd."""

import hashlib
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import rdzv
from rdzv.base.addresses import parse_endpoints
from rdzv.base.errors import RdzvError, Unreachable
from rdzv.base.timeouts import timeouts
from rdzv.client.access import Access
from rdzv.client.etcd import Etcd
from rdzv.client.hub import Hub
from rdzv.server import etcd_binary
from rdzv.tools.doctor import machine
from rdzv.tools.doctor.results import passed
from tests.harness.commands import typed
from tests.harness.lab import BIN, etcd_path, free_port
from tests.harness.processes import is_alive, until

pytest_plugins = ["tests.harness.serving"]


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def client(lab, **credentials):
    return Etcd(Access(endpoints=parse_endpoints(lab.endpoint), **credentials))


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_its_children_end_when_it_is_killed(lab):
    family = lab.serve().family()
    lab.coordinator.popen.kill()
    until(lambda: not any(map(is_alive, family)), "etcd to end")


@pytest.mark.slow
def test_etcd_is_compacted(lab, serve_here, monkeypatch):
    def refuses_the_second_revision():
        etcd.put("key", b"value")
        try:
            etcd._call("kv/range", {"key": "a2V5", "revision": "2"})
        except Unreachable as error:
            return str(error)

    monkeypatch.setattr(timeouts, "etcd_history", 1)
    serve_here()
    etcd = Etcd(lab.access())
    assert "has been compacted" in until(refuses_the_second_revision, "a compaction", 60)


@pytest.mark.parametrize("offset", [0, 10])
def test_a_port_in_use_is_named_with_its_holder(lab, serve_here, offset):
    port = lab.port + offset
    with socket.create_server(("127.0.0.1", port)), pytest.raises(RdzvError, match=f"Port {port},.*pid {os.getpid()}"):
        serve_here()


def test_tensorboard_moves_aside_and_a_folder_has_one_coordinator(lab, serve_here, capsys):
    with socket.create_server(("127.0.0.1", port := free_port())):
        serve_here(tensorboard=True, tensorboard_port=port)
    assert f"Port {port} is in use by" in capsys.readouterr().err
    with pytest.raises(RdzvError, match="Another `rdzv serve`"):
        typed("serve", f"--dir={lab.mac.folder / 'outputs'}", f"--port={free_port()}")


@pytest.mark.slow
def test_a_start_in_the_background_raises_the_coordinators_own_error(lab):
    with socket.create_server(("127.0.0.1", lab.port)), pytest.raises(RdzvError, match=f"^Port {lab.port}, for etcd"):
        rdzv.Coordinator.start(lab.mac.folder / "outputs", lab.port)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "cannot be run"),
        ("echo hello", "is not etcd"),
        ("echo etcd Version: 3.3.1", "needs 3.4 or later"),
        ('[ "$1" = --version ] && echo etcd Version: 3.7.1 || echo "last flags: ${11} ${12}."', "retention=20s ."),
    ],
)
def test_a_bad_etcd_is_explained(lab, serve_here, monkeypatch, script, message):
    """The last one also shows that --open passes no v2 flag to an etcd without it."""
    path = program(lab.folder / "bin/etcd", script) if script else lab.folder / "missing"
    monkeypatch.setenv("RDZV_ETCD", str(path))
    before = set(psutil.Process().children())
    with pytest.raises(RdzvError, match=re.escape(message)):
        serve_here(is_open=True)
    assert set(psutil.Process().children()) <= before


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


@pytest.mark.parametrize(("system", "form", "suffix"), [("linux", "gztar", ".tar.gz"), ("darwin", "zip", ".zip")])
def test_the_official_release_must_match_its_checksum(bare_machine, tmp_path, monkeypatch, system, form, suffix):
    monkeypatch.setattr(etcd_binary, "sys", SimpleNamespace(platform=system))
    name = f"etcd-{etcd_binary.RELEASE}-{platform.system().lower()}-{etcd_binary._architecture()}"
    (release := tmp_path / etcd_binary.RELEASE).mkdir()
    program(tmp_path / name / "etcd", "echo etcd Version: 3.5.21")
    bundle = Path(shutil.make_archive(release / name, form, tmp_path, name))

    (release / "SHA256SUMS").write_text(f"{'0' * 64}  {name}{suffix}\n")
    with pytest.raises(RdzvError, match=r"(?s)Found no etcd.*published checksum.*brew install etcd"):
        etcd_binary.find_etcd()
    (release / "SHA256SUMS").write_text(f"{hashlib.sha256(bundle.read_bytes()).hexdigest()}  {name}{suffix}\n")
    assert etcd_binary.find_etcd() == etcd_binary.EtcdBinary(tmp_path / "home/cache" / name / "etcd", (3, 5, 21))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("apt-get"), reason="needs Debian")
def test_the_debian_package_is_unpacked_even_without_a_package_index(tmp_path, monkeypatch):
    (tmp_path / "lists").mkdir()
    (tmp_path / "apt.conf").write_text(f'Dir::State::Lists "{tmp_path}/lists"; Dir::Cache "{tmp_path}";')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    monkeypatch.setenv("RDZV_HOME", str(tmp_path / "home"))
    assert etcd_binary._inspect(etcd_binary._from_debian()).version >= (3, 4)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_an_etcd_with_the_users_own_certificates(lab, monkeypatch):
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
    monkeypatch.setattr(machine, "torch", lambda: passed("torch", ""))  # which takes seconds, and has its own test
    monkeypatch.setattr(timeouts, "doctor_gathering", 0)
    assert "with your own certificates" in typed("doctor", f"--endpoint={lab.endpoint}", f"--rdzv-conf={conf}")
    assert (
        "ran"
        in lab.machine("pc").torchrun("--no-python", "echo", "ran", nnodes=1, flags=[f"--rdzv_conf={conf}"]).wait()
    )
