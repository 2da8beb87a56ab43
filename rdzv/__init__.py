"""Elastic training on the machines you own. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rdzv.base.console import say
    from rdzv.base.devices import pick_device
    from rdzv.base.downloads import cached, debian_package, download
    from rdzv.base.errors import Diverged, RdzvError
    from rdzv.base.failures import explain_errors
    from rdzv.base.text import guess_encoding, read_text
    from rdzv.client.fetching import fetch_shared
    from rdzv.client.weights import fetch_weights
    from rdzv.data.fingerprint import fingerprint
    from rdzv.data.loader import Loader
    from rdzv.data.order import Order
    from rdzv.data.seeds import reseed
    from rdzv.data.stream_loader import StreamLoader
    from rdzv.formats.snapshot import Stateful
    from rdzv.group.backend import init_process_group
    from rdzv.group.tcp_store import host_store
    from rdzv.integrations.kept import keep_checkpoint, last_checkpoint
    from rdzv.integrations.trainer.entry import elastic
    from rdzv.sync.settings import Sync
    from rdzv.sync.speed.balance import Share
    from rdzv.tools.control.coordinator import Coordinator
    from rdzv.tools.doctor.examine import check_health
    from rdzv.tools.doctor.results import Health
    from rdzv.worker.per_sample import PerSample
    from rdzv.worker.replica import Replica
    from rdzv.worker.settings import Settings, SweepJob
    from rdzv.worker.step import Step
    from rdzv.worker.team import Team
else:
    # Lazy, because the coordinator must not load torch, and torch loads this package on import.
    _HOMES = {
        "Coordinator": "tools.control.coordinator",
        "Diverged": "base.errors",
        "Health": "tools.doctor.results",
        "Loader": "data.loader",
        "Order": "data.order",
        "PerSample": "worker.per_sample",
        "RdzvError": "base.errors",
        "Replica": "worker.replica",
        "Settings": "worker.settings",
        "Share": "sync.speed.balance",
        "Stateful": "formats.snapshot",
        "Step": "worker.step",
        "StreamLoader": "data.stream_loader",
        "SweepJob": "worker.settings",
        "Sync": "sync.settings",
        "Team": "worker.team",
        "cached": "base.downloads",
        "check_health": "tools.doctor.examine",
        "debian_package": "base.downloads",
        "download": "base.downloads",
        "elastic": "integrations.trainer.entry",
        "explain_errors": "base.failures",
        "fetch_shared": "client.fetching",
        "fetch_weights": "client.weights",
        "fingerprint": "data.fingerprint",
        "guess_encoding": "base.text",
        "host_store": "group.tcp_store",
        "init_process_group": "group.backend",
        "keep_checkpoint": "integrations.kept",
        "last_checkpoint": "integrations.kept",
        "pick_device": "base.devices",
        "read_text": "base.text",
        "reseed": "data.seeds",
        "say": "base.console",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'rdzv' has no attribute {name!r}")
        try:
            value = globals()[name] = getattr(import_module(f"rdzv.{_HOMES[name]}"), name)
        except ModuleNotFoundError as error:
            if error.name == "torch":
                installer = import_module("rdzv.installation").INSTALLER
                error.add_note(f"rdzv.{name} needs torch, which `make etcd` leaves out. To get it, run: {installer}")
            raise
        return value


__all__ = [
    "Coordinator",
    "Diverged",
    "Health",
    "Loader",
    "Order",
    "PerSample",
    "RdzvError",
    "Replica",
    "Settings",
    "Share",
    "Stateful",
    "Step",
    "StreamLoader",
    "SweepJob",
    "Sync",
    "Team",
    "cached",
    "check_health",
    "debian_package",
    "download",
    "elastic",
    "explain_errors",
    "fetch_shared",
    "fetch_weights",
    "fingerprint",
    "guess_encoding",
    "host_store",
    "init_process_group",
    "keep_checkpoint",
    "last_checkpoint",
    "pick_device",
    "read_text",
    "reseed",
    "say",
]
