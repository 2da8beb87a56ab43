"""Checks of this machine."""

import ipaddress
import os
import platform
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from rdzv.base import addresses
from rdzv.base.failures import ERROR_PREFIX
from rdzv.base.threads import in_background
from rdzv.base.timeouts import timeouts
from rdzv.health.causes import out_of_nat
from rdzv.installation import INSTALLER
from rdzv.membership.place import this_system
from rdzv.membership.records import Member
from rdzv.tools.doctor.results import Check, failed, passed, warning
from rdzv.tools.doctor.trial import NO_TORCH_FOR_INTEL_MACS

LOW_DISK_BYTES, FULL_DISK_BYTES = 5e9, 2e8


def python() -> Check:
    return passed("Python", f"{platform.python_version()} on {this_system()}, at {sys.executable}")


def torch() -> Check:
    if not find_spec("torch"):
        if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
            return passed("torch", NO_TORCH_FOR_INTEL_MACS)
        return warning("torch", "not installed, so this machine can only coordinate", f"To train here: {INSTALLER}")
    command = [sys.executable, "-m", "rdzv.tools.doctor.trial"]
    try:
        trial = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeouts.doctor_torch)
    except subprocess.TimeoutExpired:
        return failed(
            "torch", f"it did not start in {timeouts.doctor_torch} s", "Restart the PC, or install its driver again."
        )
    lines = trial.stderr.decode(errors="replace").strip().splitlines() or [f"it crashed with code {trial.returncode}"]
    if trial.returncode:
        return failed("torch", "\n".join(lines[-3:]).removeprefix(ERROR_PREFIX), f"To install it again: {INSTALLER}")
    if warnings := [line.removeprefix("Warning: ") for line in lines if line.startswith("Warning: ")]:
        return failed("torch", lines[-1], "\n".join(warnings))  # the PC has a GPU that torch cannot use
    return passed("torch", lines[-1])


def disk(name: str, free_bytes: int, where: str) -> Check:
    detail = f"{free_bytes / 1e9:.1f} GB free {where}"
    if free_bytes >= LOW_DISK_BYTES:
        return passed(name, detail)
    fix = "Make room for checkpoints, or remove old runs."
    return failed(name, detail, fix) if free_bytes < FULL_DISK_BYTES else warning(name, detail, fix)


def own_disk() -> Check:
    return disk("disk", shutil.disk_usage(Path.cwd()).free, f"in {Path.cwd()}")


def host_name() -> Check:
    name = socket.gethostname()
    try:
        address = in_background(lambda: socket.gethostbyname(name), "rdzv-resolve").result(timeouts.doctor_resolve)
    except (OSError, UnicodeError):
        return passed("host name", f"{name} does not resolve, which rdzv never needs")
    if addresses.is_loopback(address):
        detail = f"{name} resolves to {address}. rdzv goes by IP, but under torch's own backends Gloo would hang"
        return warning(
            "host name", detail, f"For those, give {name} this machine's LAN address in the system's hosts file."
        )
    return passed("host name", f"{name} resolves to {address}")


def route_towards(host: str) -> list[Check]:
    """When the coordinator does not answer. A name that does not resolve has been reported already."""
    try:
        own = addresses.address_towards(str(ipaddress.ip_address(host)))
    except ValueError:
        return []
    except OSError:
        return [failed("address", f"no adapter leads to {host}", "Connect this machine to the Mac's network.")]
    fix = "" if addresses.is_loopback(own) else "If that is not the Mac's network, turn off any VPN."
    return [passed("address", f"the route to {host} is from {own} on {addresses.adapter_with(own)}. {fix}".strip())]


def address(me: Member, seen_as: str | None) -> Check:
    """The address that a node here would offer its peers, and why."""
    adapter, route = addresses.adapter_with(me.address), me.place.route
    chosen = me.address + (f" on {adapter}" if adapter else "")
    if route == "on the coordinator":
        reachable_at = " or ".join(addresses.lan_addresses() or [me.address])
        return passed("address", f"this is the coordinator, which PCs reach at {reachable_at}")
    relay = "Other PCs cannot connect to it, so a run with them uses the relay."
    if route == "tunnel":
        return warning("address", f"{chosen}, as the coordinator is reached through a forwarded port", relay)
    if route == "translated":
        detail = f"{chosen}, but the coordinator sees {seen_as}: this machine is behind NAT or a forwarded port"
        return warning(
            "address", detail, f"If other PCs cannot connect to it, a run with them uses the relay.\n{out_of_nat(me)}"
        )
    if route == "set by hand":
        detail = f"{chosen}, from RDZV_ADDRESS, but the coordinator sees {seen_as}"
        return warning("address", detail, "Unless the other PCs reach this address, unset RDZV_ADDRESS.")
    why = "from RDZV_ADDRESS" if os.environ.get("RDZV_ADDRESS") else "as that leads to the coordinator"
    with suppress(OSError):
        if (default := addresses.default_address()) != me.address:
            why += f". The default route is on {addresses.adapter_with(default)} ({default}), which is not used"
    return passed("address", f"{chosen}, {why}")
