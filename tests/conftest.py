import os
import sys

import pytest
from hypothesis import settings

from tests.harness.lab import STARTUP, Lab
from tests.harness.lan import can_make_namespaces

settings.register_profile("rdzv", deadline=None, derandomize=True, database=None)
settings.load_profile("rdzv")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each of its trainers


def pytest_collection_modifyitems(items):
    """The slow ones first, so that parallel workers end together."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture
def lab(tmp_path, request):
    """Machines that share this host's loopback."""
    if sys.platform == "win32" and not request.node.get_closest_marker("cuda"):  # those only start and kill
        pytest.skip("steers processes with POSIX signals")
    if "RDZV_TEST_NO_ETCD" in os.environ:
        pytest.skip("needs etcd: run this once with a network, or set RDZV_ETCD")
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def lan(tmp_path):
    """Machines in network namespaces, whose host names resolve nowhere."""
    if not can_make_namespaces():
        pytest.skip("needs root on Linux, with iproute2, to make network namespaces")
    lab = Lab(tmp_path, on_lan=True)
    yield lab
    lab.close()


@pytest.fixture
def train_here(tmp_path, monkeypatch, capsys):
    """Runs train/main.py in this process and in an empty folder, which saves starting Python. Gives its output."""
    from train.hydra_app import run_with_hydra
    from train.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)  # or pytest would count as the run's code

    def train(*overrides):
        monkeypatch.setattr(sys, "argv", ["main.py", *map(str, overrides)])
        capsys.readouterr()
        run_with_hydra(main)
        return capsys.readouterr().err

    return train
