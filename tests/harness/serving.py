"""`rdzv serve` in the test's own process, which spares the second that a new Python takes.

A test module gets the fixture with `pytest_plugins = ["tests.harness.serving"]`.
"""

import asyncio
import os
from unittest import mock

import pytest

from rdzv.base.start_state import STATE_VARIABLE
from rdzv.base.threads import in_background
from rdzv.base.timeouts import timeouts
from rdzv.server.serve import Options, Server
from tests.harness.lab import etcd_path
from tests.harness.processes import until


@pytest.fixture
def serve_here(lab, monkeypatch):
    """Starts the lab's coordinator on a thread, with a real etcd, or starts it again. It takes `Options`' keywords."""
    monkeypatch.setenv("RDZV_ETCD", str(etcd_path()))
    monkeypatch.setenv("RDZV_HOME", str(lab.home))
    monkeypatch.setattr(timeouts, "child_stop", 0.1)
    state, running = lab.folder / "serve.state", []

    def stop():
        while running:
            server, ended = running.pop()
            server.stop()
            ended.result()

    def serve(**options):
        stop()
        state.unlink(missing_ok=True)
        server = Server(Options(**{"directory": lab.mac.folder / "outputs", "port": lab.port, **options}))
        with mock.patch.dict(os.environ, {STATE_VARIABLE: str(state), "RDZV_HOME": str(lab.home)}):
            ended = in_background(lambda: asyncio.run(server.serve()), "serve")
            until(lambda: state.exists() or ended.done(), "the coordinator")
        if ended.done():
            raise ended.exception()
        running.append((server, ended))

    yield serve
    stop()
