"""If a new torch fails here, rdzv/torch_private.py is the one file to fix."""

import importlib.util
import os
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.elastic.agent.server import WorkerSpec, api
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing import api as multiprocessing_api
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from rdzv import torch_private
from rdzv.torchrun.binding import STARTUP


def test_the_names_that_we_replace_exist():
    assert callable(api._get_fq_hostname)
    assert callable(multiprocessing_api._get_default_signal)
    for method in ("_assign_worker_ranks", "_start_workers", "_monitor_workers", "_exit_barrier"):
        assert callable(getattr(LocalElasticAgent, method))


def test_the_agent_is_found_and_steered(tmp_path):
    class Calling(LocalElasticAgent):
        def call_the_handler(self):
            return torch_private.Agent.calling()

    spec = WorkerSpec("role", local_world_size=2, rdzv_handler=None, entrypoint="true", max_restarts=3)
    real = Calling(spec, DefaultLogsSpecs(str(tmp_path)))
    assert torch_private.Agent.calling() is None
    agent = real.call_the_handler()
    assert agent.restarts_left == 3
    agent.number_workers(first_rank=3, world_size=6)
    workers = real._assign_worker_ranks(None, 1, 2, spec)
    assert [(each.local_rank, each.global_rank, each.world_size) for each in workers] == [(0, 3, 6), (1, 4, 6)]


def test_on_windows_ctrl_c_is_not_passed_on_and_workers_are_stopped_with_sigterm(monkeypatch):
    sent = []
    monkeypatch.setattr(SubprocessHandler, "close", lambda _, death_sig: sent.append(death_sig))
    monkeypatch.setattr(multiprocessing_api, "_get_default_signal", None)
    torch_private.fix_windows_signals()
    for death_sig in (signal.SIGINT, multiprocessing_api._get_default_signal()):
        SubprocessHandler.close(None, death_sig=death_sig)
    assert sent == [signal.SIGTERM]


def test_the_compiler_is_seen_on_the_stack_and_its_result_is_not():
    seen = []

    def backend(graph, _):
        seen.append(torch_private.is_compiling(sys._getframe()))
        return lambda *inputs: seen.append(torch_private.is_compiling(sys._getframe())) or graph(*inputs)

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert seen == [True, False]
    assert all(map(importlib.util.find_spec, torch_private.COMPILER_MODULES))


def test_gloo_binds_by_address(tmp_path):
    tensor, store = torch.ones(2), dist.FileStore(str(tmp_path / "store"), 1)  # Windows has no HashStore
    assert torch_private.gloo_group(store, 0, 1, "127.0.0.1", timedelta(seconds=5)).allreduce([tensor]).wait()


@pytest.mark.slow
def test_an_ordinary_script_binds_by_address_unless_it_names_an_adapter_and_keeps_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("is_the_users = True")
    script = """
import os, sys, sitecustomize
assert sitecustomize.is_the_users and "torch" not in sys.modules
import pytest, torch.distributed as dist
from datetime import timedelta
dist.init_process_group("gloo", "file:store", timedelta(seconds=7), world_size=1, rank=0)
assert dist.group.WORLD._get_backend(sys.modules["torch"].device("cpu")).options._timeout.seconds == 7
os.environ["GLOO_SOCKET_IFNAME"] = "my own"
with pytest.raises(RuntimeError, match="my own"):
    dist.new_group([0])
"""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(STARTUP), str(tmp_path), os.environ["PYTHONPATH"]]),
        "RDZV_GLOO_ADDRESS": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "not an adapter",
    }
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("stock", "owner"), [("", "rdzv"), ("1", "torch")])
def test_the_plugin_takes_the_name_etcd_and_loads_nothing_heavy(stock, owner, monkeypatch):
    monkeypatch.setenv("RDZV_STOCK", stock)
    script = """
import sys
from torch.distributed.elastic.rendezvous import rendezvous_handler_registry as handlers
print(*(handlers._registry[name].__module__.split(".")[0] for name in ("etcd", "etcd-v3")))
print(*sorted(name for name in sys.modules if name.startswith("rdzv")))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output == f"{owner} rdzv\nrdzv rdzv.torch_private rdzv.torchrun rdzv.torchrun.plugin\n"
