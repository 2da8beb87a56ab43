"""Where machines are. Always by IP: on a home network, host names often resolve nowhere."""

import errno
import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from rdzv.base.errors import RdzvError

ETCD_PORT = 2379
HUB_PORT_OFFSET = 10
TENSORBOARD_PORT = 6006
LOOPBACK = "127.0.0.1"


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_endpoints(text: str, default_port: int = ETCD_PORT) -> tuple[Endpoint, ...]:
    """Read `HOST[:PORT]`, or several with commas between them."""
    endpoints = []
    for item in (text.strip() or LOOPBACK).split(","):
        try:
            url = urlsplit(item.strip() if "://" in item else f"//{item.strip()}")
            host, port = url.hostname, url.port
        except ValueError:
            host = port = None
        if not host or host == "mac_ip" or " " in host:
            raise RdzvError(
                f"The endpoint {text} is not an address. "
                f"Use the one that `make etcd` prints, such as 192.168.1.20:{ETCD_PORT}."
            )
        endpoints.append(Endpoint(host, port or default_port))
    return tuple(endpoints)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def address_towards(host: str) -> str:
    """This machine's address on the adapter that leads to `host`. Connecting over UDP sends nothing."""
    options = socket.getaddrinfo(host, ETCD_PORT, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(options, key=lambda option: option[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def default_address() -> str:
    return address_towards("198.51.100.1")  # reserved for examples, so it takes the default route


def own_address(coordinator_host: str) -> str:
    """The address that this machine offers its peers."""
    chosen = os.environ.get("RDZV_ADDRESS")
    if not chosen:
        return address_towards(coordinator_host)
    if adapter_with(chosen) is None and not chosen.startswith("127."):
        raise RdzvError(
            f"RDZV_ADDRESS={chosen} is not an address of this machine. "
            f"Unset it, or choose one of {', '.join(lan_addresses() or [LOOPBACK])}."
        )
    return chosen


def is_lost(address: str) -> bool:
    """Whether this machine no longer has the address. Cheap enough to ask several times a second."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError as error:
        return error.errno == errno.EADDRNOTAVAIL and not is_loopback(address)
    return False


def present_address(coordinator_host: str) -> str:
    """As `own_address`, in the middle of a run, which goes on even if the chosen address is lost."""
    chosen = os.environ.get("RDZV_ADDRESS")
    return chosen if chosen and not is_lost(chosen) else address_towards(coordinator_host)


def address_among(own: str, peers: Iterable[str]) -> str:
    """A node on the coordinator's machine knows itself as loopback, which is no use to peers elsewhere."""
    remote = [peer for peer in peers if not is_loopback(peer)]
    with suppress(OSError):  # at the end of a tunnel, there may be no route
        return address_towards(remote[0]) if remote and is_loopback(own) else own
    return own


def adapter_with(address: str) -> str | None:
    adapters = psutil.net_if_addrs().items()
    return next((name for name, items in adapters if any(item.address == address for item in items)), None)


def lan_addresses() -> list[str]:
    """This machine's IPv4 addresses, the likeliest to be the home network first."""
    default = None
    with suppress(OSError):
        default = default_address()
    states = psutil.net_if_stats()
    ranked = []
    for adapter, items in psutil.net_if_addrs().items():
        for item in items:
            if item.family == socket.AF_INET and adapter in states and states[adapter].isup:
                address = ipaddress.ip_address(item.address)
                is_tunnel = item.ptp is not None  # a VPN often holds the default route
                if not address.is_loopback:
                    ranked.append((address.is_link_local, is_tunnel, item.address != default, item.address))
    return [entry[-1] for entry in sorted(ranked)]


def machine_id() -> str:
    """Cloned machines share a name, but not their addresses too."""
    return " ".join([socket.gethostname(), *sorted(lan_addresses())])


def free_port(address: str = LOOPBACK) -> int:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as holder:
        holder.bind((address, 0))
        return int(holder.getsockname()[1])
