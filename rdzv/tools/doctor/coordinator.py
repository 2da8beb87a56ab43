"""Checks of etcd and the hub."""

import json
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice

import etcd as python_etcd

from rdzv.base.addresses import Endpoint
from rdzv.base.console import plain_name
from rdzv.base.errors import RdzvError
from rdzv.base.link_timing import round_trip_seconds
from rdzv.base.threads import in_background
from rdzv.base.timeouts import timeouts
from rdzv.client.etcd import Etcd
from rdzv.client.http_client import NETWORK_ERRORS
from rdzv.formats.hub_messages import HubInfo
from rdzv.membership.session import new_id
from rdzv.tools.doctor import machine
from rdzv.tools.doctor.results import Check, failed, failed_with, passed, warning

SLOW_ROUND_TRIP_SECONDS = 0.25  # a heartbeat's interval
LARGE_DATABASE_BYTES = 1.6e9  # etcd refuses writes at 2 GiB
_RESTART = "Start `make etcd` again, which begins with an empty etcd. For one of your own:"


def etcd_checks(etcd: Etcd) -> list[Check]:
    """All at once, so that a frozen etcd costs one timeout."""
    trials: dict[str, Callable[[str, Etcd], Check]] = {
        "etcd": _status,
        "etcd health": _health,
        "etcd alarms": _alarms,
        "etcd size": _size,
        "etcd write": _write,
        "etcd v2 API": _v2,
    }
    running = {name: in_background(partial(trial, name, etcd), "rdzv-check") for name, trial in trials.items()}
    checks = [_outcome(name, future) for name, future in running.items()]
    if checks[0].state == "ok":
        checks.append(_outcome("round trip", in_background(partial(_round_trip, "round trip", etcd), "rdzv-check")))
    return checks


def hub_checks(endpoint: Endpoint, hub_info: HubInfo | None) -> Iterator[Check]:
    if hub_info is None:
        detail = "none, as `rdzv serve` did not start this etcd: no relay, and checkpoints stay on the nodes"
        yield warning("hub", detail, "For those, use `make etcd`.")
    else:
        yield passed("hub", f"at {endpoint}, on {plain_name(hub_info.name)}")
        yield machine.disk("hub disk", hub_info.free_bytes, "on the coordinator")


def _outcome(name: str, future: Future[Check]) -> Check:
    try:
        return future.result(timeouts.doctor_check)
    except RdzvError as error:
        return failed_with(name, error)
    except (TimeoutError, ValueError, KeyError):
        return failed(name, f"no proper answer in {timeouts.doctor_check} s", f"{_RESTART} read its log.")


def _status(name: str, etcd: Etcd) -> Check:
    status = etcd.status()
    detail = f"version {status['version']} at {etcd.endpoint}"
    if not int(status.get("leader", 0)):
        return failed(name, f"{detail}, without a leader", "Start more than half of this etcd cluster's members.")
    return passed(name, f"{detail}, with a leader")


def _health(name: str, etcd: Etcd) -> Check:
    reply = json.loads(etcd.access.request("etcd", etcd.endpoint, "GET", "/health", timeout=timeouts.connect).data)
    if reply["health"] == "true":
        return passed(name, "healthy")
    return failed(
        name, f"unhealthy: {reply.get('reason') or 'it has an alarm, or no leader'}", f"{_RESTART} read its log."
    )


def _alarms(name: str, etcd: Etcd) -> Check:
    if alarms := etcd.alarms():
        return failed(name, ", ".join(alarms), f"{_RESTART} etcdctl compaction, defrag, and alarm disarm.")
    return passed(name, "none")


def _size(name: str, etcd: Etcd) -> Check:
    size = int(etcd.status().get("dbSize", 0))
    if size > LARGE_DATABASE_BYTES:
        return warning(name, f"{size / 1e6:.0f} MB", f"{_RESTART} add --auto-compaction-retention=1m.")
    return passed(name, f"{size / 1e6:.2f} MB")


def _write(name: str, etcd: Etcd) -> Check:
    key = f"/rdzv/doctor/{new_id()}"
    revision = etcd.read(key)[1]
    try:
        lease = etcd.grant(timeouts.doctor_check)
        etcd.put(key, b"", lease)
    except RdzvError as error:
        return failed(name, str(error).splitlines()[0], f"{_RESTART} clear its alarms, and turn off its user accounts.")
    is_renewed = etcd.keep_alive(lease, timeouts.connect)
    etcd.revoke(lease, timeouts.connect)
    seen = (entry is not None for changes in etcd.watch(key, revision) for _, entry in changes)
    if is_renewed and list(islice(seen, 2)) == [True, False]:
        return passed(name, "a write, a lease and a watch work")
    return failed(name, "a lease or a watch went wrong", "Connect to etcd itself, with no proxy in between.")


def _v2(name: str, etcd: Etcd) -> Check:
    """Asked as torch's own handler would, through python-etcd."""
    off = passed(name, "off. Only RDZV_STOCK=1 needs it: `rdzv serve --open`, with etcd 3.4 or 3.5")
    access = etcd.access
    if access.server_name:
        return off
    logging.getLogger("etcd.client").disabled = True  # it warns of every answer that is not v2's
    tls = {"ca_cert": access.cacert, "cert": (access.cert, access.key) if access.key else access.cert}
    try:
        python_etcd.Client(*etcd.endpoint, protocol=access.protocol, read_timeout=timeouts.connect, **tls).read("/")
    except (python_etcd.EtcdException, *NETWORK_ERRORS):
        return off
    return passed(name, "on, so RDZV_STOCK=1 works")


def _round_trip(name: str, etcd: Etcd) -> Check:
    seconds = round_trip_seconds(partial(etcd.read, "/rdzv/doctor/none"))
    if seconds > SLOW_ROUND_TRIP_SECONDS:
        fix = "Use a cable, or give the nodes more patience: --rdzv_conf lease_seconds=5"
        return warning(name, f"{1000 * seconds:.0f} ms to etcd", fix)
    return passed(name, f"{1000 * seconds:.1f} ms to etcd")
