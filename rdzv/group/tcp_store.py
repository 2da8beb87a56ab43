"""Meeting without etcd: one machine hosts a TCPStore, and is not a worker itself."""

import os
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from rdzv.base.addresses import LOOPBACK, Endpoint, lan_addresses, parse_endpoints
from rdzv.base.console import Waiting, say
from rdzv.base.errors import RdzvError
from rdzv.base.timeouts import timeouts

PORT = 12355


def host_store(port: int = PORT) -> dist.Store:
    """Serve a store on a thread, for as long as the result is kept. Anyone on the network can use it."""
    try:
        # Windows' wheels lack libuv.
        store = dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, use_libuv=False)
    except RuntimeError as error:
        raise RdzvError(
            f"Cannot listen on port {port}. Is another store running? Stop it, or pass another port."
        ) from error
    say(f"The store is at {(lan_addresses() or [LOOPBACK])[0]}:{store.port}")
    return store


def join_store(address: str, timeout: timedelta) -> tuple[dist.Store, int, int, str]:
    """The store, this worker's rank, the group's size, and the store's host."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise RdzvError("Set WORLD_SIZE to the number of workers, and give each its own RANK, from 0 up.")
    endpoint = parse_endpoints(address, PORT)[0]
    _wait_for(endpoint, time.monotonic() + timeout.total_seconds())
    say(f"Waiting for all {size} workers to reach the store.")
    return dist.TCPStore(*endpoint, timeout=timeout, use_libuv=False), int(rank), int(size), endpoint.host


def _wait_for(endpoint: Endpoint, deadline: float) -> None:
    """torch retries too, but with a page of warnings for each try."""
    waiting = Waiting(quiet_seconds=0)
    while time.monotonic() < deadline:
        try:
            socket.create_connection(endpoint, timeouts.connect).close()
        except OSError:
            waiting.because(
                f"No store at {endpoint} yet. Is it running, and may Python pass its firewall? Still trying."
            )
            time.sleep(timeouts.retry)
        else:
            return
    raise RdzvError(f"No store at {endpoint}. Start it there, and let Python through its firewall.")
