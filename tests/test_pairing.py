"""Who gets in, against a real hub and a real etcd."""

import os
import shutil
import ssl
import stat
import subprocess
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from urllib3.exceptions import InsecureRequestWarning

from rdzv.base import files
from rdzv.base.errors import NotPaired, RdzvError, Unreachable
from rdzv.client.access import Access
from rdzv.client.etcd import Etcd
from rdzv.client.hub import Hub, ask_unpaired
from rdzv.client.pairing import applicant, certificates
from rdzv.client.pairing.code import ALPHABET, new_code, proof, read_code
from rdzv.client.pairing.discovery import discover, given_access
from rdzv.formats.hub_messages import Application, Grant
from rdzv.server.authority import Authority
from tests.harness import tools
from tests.harness.lab import BIN
from tests.workload.checker import check
from tests.workload.job import Job

pytest_plugins = ["tests.harness.serving"]


@pytest.fixture
def stranger(lab, serve_here, monkeypatch):
    """Connects as a PC with a home of its own."""
    monkeypatch.setenv("RDZV_HOME", str(lab.folder / "own"))

    def connect(token="", endpoint=None):
        monkeypatch.setenv("RDZV_TOKEN", token)
        return discover(given_access(endpoint or lab.endpoint))

    return connect


@given(st.text(ALPHABET, min_size=16, max_size=16), st.sampled_from(["", "-", " ", "\N{EN DASH}"]))
def test_a_code_may_be_typed_in_any_way(characters, between):
    typed = between.join(characters[at : at + 4] for at in range(0, 16, 4)).lower().replace("0", "o").replace("1", "l")
    assert read_code(f' "{typed}"\r\n').replace("-", "") == characters
    assert read_code(typed[1:]) is None


@pytest.mark.slow
def test_a_stranger_can_read_and_write_nothing(lab, stranger, tmp_path):
    old_code = Authority(lab.mac.folder / "outputs").code
    lab.serve("--reset-pairings")
    Etcd(lab.access()).put("secret", b"value")
    with pytest.raises(NotPaired, match=r"(?s)is not paired.*RDZV_TOKEN"):
        stranger()
    with pytest.raises(NotPaired, match="is not the pairing code"):
        stranger(old_code)
    with pytest.raises(NotPaired, match="four groups of four"):
        stranger("hunter2")
    assert not (lab.folder / "own").exists()

    def context(bundle=None):
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        if bundle:
            trusting.load_cert_chain(bundle)
        return trusting

    def status(tls, port, method, path):
        connection = HTTPSConnection("127.0.0.1", port, context=tls) if tls else HTTPConnection("127.0.0.1", port)
        try:
            connection.request(method, path, '{"key": "c2VjcmV0", "worker": "a", "recipe": "a", "lines": ["x"]}')
            return connection.getresponse().status
        except (OSError, HTTPException):
            return 499
        finally:
            connection.close()

    (etcd,) = lab.coordinator.children("etcd")
    etcd_ports = {each.laddr.port for each in etcd.net_connections() if each.status == "LISTEN"}
    requests = [(port, "GET", "/version") for port in etcd_ports]
    requests += [(lab.port, "POST", f"/v3/kv/{call}") for call in ("range", "put")]
    requests += [(lab.port + 10, "GET", f"/v1/{path}") for path in ("health", "zeros", "runs/a/newest", "relay/a/2/0")]
    requests += [(lab.port + 10, "POST", "/v1/runs/a/records")]
    foreign = Authority(tmp_path / "another").server_file
    for tls in (None, context(), context(foreign)):
        assert [request for request in requests if status(tls, *request) < 400] == []
    assert not list((lab.mac.folder / "outputs/runs").iterdir())
    assert [request for request in requests if status(context(lab.access().cert), *request) >= 400] == []


def test_a_man_in_the_middle_gains_nothing_and_never_hears_the_code(lab, serve_here, stranger, monkeypatch):
    """It shows its own authority, passes the application on, and then signs by itself."""
    serve_here()
    own, heard = certificates.new_authority(), []
    authority = certificates.certificate_in(own)

    def meddle(etcd, application):
        heard.extend([application.model_dump_json(), ask_unpaired(etcd, application)])
        forged = certificates.for_node(own, application.public_key)
        return Grant(certificate=forged, proof=application.proof).model_dump_json()

    monkeypatch.setattr("rdzv.client.pairing.discovery.ask_unpaired", lambda _: authority.encode())
    monkeypatch.setattr(applicant, "ask_unpaired", meddle)
    with pytest.raises(NotPaired):
        stranger(lab.token)
    assert lab.token not in heard[0]
    assert heard[1] == b"That is not the pairing code."


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_paired_pc_cannot_pose_as_the_coordinator(tmp_path):
    authority, (_, public) = Authority(tmp_path), certificates.new_key()
    grant = authority.grant(
        Application(public_key=public, proof=proof(authority.code, "node", authority.certificate, public))
    )
    (tmp_path / "node.pem").write_text(grant.certificate)
    verify = ["openssl", "verify", "-x509_strict", "-CAfile", authority.certificate_file, "-purpose"]
    assert [
        subprocess.run([*verify, use, tmp_path / "node.pem"]).returncode == 0 for use in ("sslclient", "sslserver")
    ] == [True, False]


def test_a_pairing_outlasts_a_restart_and_a_new_address_but_not_a_reset(lab, serve_here, stranger, capsys, recwarn):
    serve_here()
    assert f"Pairing code: {lab.token}" in capsys.readouterr().out
    stranger(lab.token.lower())
    assert not [each for each in recwarn if each.category is InsecureRequestWarning]
    serve_here()
    # Neither is in the coordinator's certificate. On macOS, loopback has only one address.
    elsewhere = "127.0.0.7" if sys.platform == "linux" else "localhost"
    access, old_code = stranger(endpoint=f"{elsewhere}:{lab.port}"), lab.token
    assert Etcd(access).has_hub()
    assert Hub(access, access.endpoints[0]).greet().healthy
    outputs = lab.mac.folder / "outputs"
    for secret in [outputs / "token", *outputs.rglob("*.pem"), *(lab.folder / "own").rglob("*.pem")]:
        assert stat.S_IMODE(secret.stat().st_mode) == 0o600

    serve_here(reset_pairings=True)
    with pytest.raises(Unreachable, match="pairings were reset"):
        Etcd(Access(**access.model_dump())).has_hub()
    for token in ("", old_code):
        with pytest.raises(NotPaired):
            stranger(token)
    assert Etcd(stranger(lab.token)).has_hub()
    assert Etcd(lab.access()).has_hub()


def test_stored_pairings_open_and_damaged_ones_are_explained(tmp_path):
    first = Authority(tmp_path)
    (tmp_path / "token").write_text(f"\ufeff{first.code.lower()}\r\n", encoding="utf-8")
    server = first.server_file.read_text()
    again = Authority(tmp_path)
    assert (again.code, again.certificate) == (first.code, first.certificate)
    assert again.server_file.read_text() != server
    (tmp_path / "tls/v1/authority-key.pem").write_text("")
    with pytest.raises(RdzvError, match=r"is damaged.*--reset-pairings"):
        Authority(tmp_path)
    (tmp_path / "token").write_text("")
    with pytest.raises(RdzvError, match="holds no pairing code"):
        Authority(tmp_path)


@pytest.mark.parametrize("status", [0, 5])
def test_on_windows_a_new_private_folder_is_opened_to_the_user_by_name(tmp_path, monkeypatch, capsys, status):
    """Its owner may be the administrators. No Windows here keeps access lists, so this sees only what is asked."""
    asked = []

    def icacls(command, **_):
        asked.append(command[1:])
        return subprocess.CompletedProcess(command, status)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(subprocess, "run", icacls)
        for name in ("token", "new/a.pem", "new/b.pem"):
            files.write_private(tmp_path / name, "secret")
    assert asked == [[str(tmp_path / "new"), "/grant", f"{psutil.Process().username()}:(OI)(CI)F"]]
    assert ("icacls failed" in capsys.readouterr().err) == bool(status)


@pytest.mark.slow
def test_the_first_torchrun_asks_once_and_no_secret_is_left_lying_about(lab, serve_here):
    serve_here()
    job, pc, own = Job(), lab.machine("pc"), {"RDZV_HOME": lab.folder / "own"}
    output = pc.torchrun("--no-python", "true", env=own).wait("failure")
    assert output.count("is not paired") == 1
    assert "Traceback" not in output

    ours, theirs = os.openpty()
    node = pc.start(
        "sh",
        "-c",
        f'exec "$@" < {os.ttyname(theirs)}',
        "sh",
        *pc.torchrun_line("--no-python", "env", nnodes=1),
        env=own | {"RDZV_TOKEN": new_code()},
    )
    node.expect("(?s)RDZV_TOKEN is not the pairing code.*Pairing code: ")
    os.write(ours, f"{new_code()}\n".encode())
    node.expect("That is not the pairing code")
    os.write(ours, f"{lab.token.lower()}\n".encode())
    assert "Paired with" in node.wait()

    faketime = [tools.from_debian("faketime", "faketime"), "-f", "-30h"]
    assert (
        "can use the coordinator"
        in pc.start(*faketime, BIN / "rdzv", "pair", f"--endpoint={lab.endpoint}", env=own).wait()
    )
    other = {"RDZV_HOME": lab.folder / "other", "RDZV_TOKEN": lab.token}
    assert (
        lab.token
        not in lab.machine("other").torchrun("--no-python", "env", nnodes=1, flags=["--rdzv_id=env"], env=other).wait()
    )
    job.start(pc, env=own | {"RDZV_TOKEN": lab.token}).wait()
    check(lab.mac.run_folder(), job)
    kept = [
        *lab.folder.glob("machines/*/outputs/runs/**/*"),
        *lab.folder.glob("machines/mac/outputs/logs/*"),
        *lab.folder.glob("*-pc.log"),
    ]
    for path in filter(os.path.isfile, kept):
        assert lab.token.encode() not in path.read_bytes()
        assert b"PRIVATE KEY" not in path.read_bytes()
