"""This machine's cache, and downloads into it."""

import hashlib
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import rdzv
from rdzv.base.timeouts import timeouts
from rdzv.server.authority import Authority
from tests.harness.processes import until

MEGABYTE = bytes(1 << 20)


class Site(BaseHTTPRequestHandler):
    """`/SENT/PROMISED` sends so many megabytes, of so many that it has promised."""

    def do_GET(self):
        sent, promised = map(int, self.path.split("/")[-2:])
        self.send_response(200)
        self.send_header("Content-Length", promised * len(MEGABYTE))
        self.end_headers()
        for _ in range(sent):
            self.wfile.write(MEGABYTE)


@contextmanager
def site(tls=None):
    with HTTPServer(("127.0.0.1", 0), Site) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RDZV_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "*")
    return tmp_path / "home/cache"


def test_the_cache_fetches_once_verifies_and_replaces_a_damaged_copy(cache):
    calls, sha256 = [], hashlib.sha256(b"good").hexdigest()
    sources = [lambda: b"bad", lambda: calls.append(1) or b"good"]
    with pytest.raises(rdzv.RdzvError, match="SHA-256"):
        rdzv.cached("data", sources[0], sha256=sha256)
    assert not list(cache.glob("data*"))
    for _ in range(2):
        path = rdzv.cached("data", *sources, sha256=sha256)
    assert len(calls) == 1
    path.write_bytes(b"rot")
    assert rdzv.cached("data", *sources, sha256=sha256).read_bytes() == b"good"


def test_what_the_first_release_cached_is_found(cache):
    (cache / "text").mkdir(parents=True)
    (cache / "text/default.txt").write_bytes(b"kept")
    assert rdzv.cached("text/default.txt", lambda: b"fetched again").read_bytes() == b"kept"


def test_one_fetches_while_another_waits_and_says_so(monkeypatch, capsys):
    def slow():
        has_begun.set()
        until(lambda: "Waiting for another process to fetch data" in capsys.readouterr().err, "the notice", 30)
        return b"first"

    monkeypatch.setattr(timeouts, "cache_lock_notice", 0)
    has_begun = threading.Event()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(rdzv.cached, "data", slow)
        has_begun.wait()
        assert rdzv.cached("data", lambda: b"second").read_bytes() == first.result().read_bytes() == b"first"


def test_a_cache_that_cannot_be_written_is_explained(cache):
    cache.parent.write_text("a file")
    with pytest.raises(rdzv.RdzvError, match=r"Cannot keep data in .*RDZV_HOME"):
        rdzv.cached("data", lambda: b"")


def test_a_url_is_streamed_to_disk():
    with site() as url:
        tracemalloc.start()
        try:
            path = rdzv.cached("large", f"{url}/40/40")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert path.stat().st_size == 40 << 20
    assert peak < 10 << 20


def test_a_download_that_breaks_off_is_not_kept():
    with site() as url:
        with pytest.raises(rdzv.RdzvError, match=r"(?s)connection broke.*unknown url type.*put the file at"):
            rdzv.cached("data", f"{url}/1/2", "example")
        assert rdzv.cached("data", f"{url}/1/2", f"{url}/2/2").stat().st_size == 2 << 20


def test_a_download_goes_through_the_users_proxy(monkeypatch):
    with site() as url:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", url)
        assert rdzv.download("http://127.0.0.1:1/1/1") == MEGABYTE


def test_a_download_asks_the_system_whom_to_trust(tmp_path, monkeypatch):
    """python.org's Python for macOS has no list of its own, as this one has none while the variables lead nowhere."""
    authority = Authority(tmp_path)
    with site(authority.server_context()) as url:
        for variable in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
            monkeypatch.setenv(variable, str(tmp_path / "nowhere"))
        with pytest.raises(rdzv.RdzvError, match=r"(?i)certificate|WinError"):  # Wine gives the latter
            rdzv.download(f"{url}/1/1")
        if sys.platform == "linux":  # on other systems, only their owner can add to the list
            monkeypatch.setattr("truststore._openssl._CA_FILE_CANDIDATES", [str(authority.certificate_file)])
            assert rdzv.download(f"{url}/1/1") == MEGABYTE
