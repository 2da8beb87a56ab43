"""A small TCP port at which a member says who it is. It shows what a connection for Gloo would meet."""

import errno
import json
import socket
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

from rdzv.base.addresses import Endpoint
from rdzv.base.link_timing import bytes_per_second
from rdzv.base.threads import in_background, start_thread
from rdzv.base.timeouts import timeouts

ProbeFailure = Literal["refused", "silent", "no route"]

MOST_CLIENTS = 16
MOST_IDLE_CONNECTIONS = 256
MOST_ANSWER_BYTES = 4096
ECHO_BYTES = 1 << 20  # at a time, so that a wait for the GIL costs little
FIRST_BURST_BYTES, LARGEST_BURST_BYTES = 64 << 10, 8 << 20
SHORTEST_BURST_SECONDS, FEWEST_BURSTS = 0.03, 2
_SEND_ZEROS, _ECHO, _STAY_IDLE = b"0", b"e", b"k"
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, 10051, 10065)  # the last two are Windows' own


class ProbeServer:
    """Anyone may probe it, and learns a random id and `note`. A client may then stay idle, or time zeros or an echo."""

    def __init__(self, member_id: str, address: str, note: Callable[[], str | None] = lambda: None) -> None:
        self._id = member_id
        self.note = note
        self._idle: set[socket.socket] = set()
        self._free_slots = threading.Semaphore(MOST_CLIENTS)
        # On every adapter: a worker on the coordinator's machine knows itself only as loopback.
        self._listener = socket.create_server(("", 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        self.port: int = self._listener.getsockname()[1]
        start_thread(self._keep_answering, "rdzv-probe-server")

    def close(self) -> None:
        _hang_up(self._listener)
        self._listener.close()
        for connection in list(self._idle):
            _hang_up(connection)

    def _keep_answering(self) -> None:
        while self._listener.fileno() != -1:
            with suppress(OSError), self._listener.accept()[0] as connection:
                connection.sendall(json.dumps([self._id, self.note()]).encode())
                if self._free_slots.acquire(blocking=False):
                    start_thread(partial(self._serve, connection.dup()), "rdzv-probe-client")

    def _serve(self, connection: socket.socket) -> None:
        until = time.monotonic() + timeouts.probe_visit
        request = b""
        with connection:
            with suppress(OSError):
                connection.settimeout(timeouts.probe_visit)
                request = connection.recv(1)
                while request == _SEND_ZEROS and time.monotonic() < until:
                    connection.sendall(bytes(64 << 10))
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while request == _ECHO and time.monotonic() < until and (piece := connection.recv(ECHO_BYTES)):
                    connection.sendall(piece)
            self._free_slots.release()
            if request == _STAY_IDLE and len(self._idle) < MOST_IDLE_CONNECTIONS:
                with suppress(OSError):
                    _keep_alive(connection)
                    connection.sendall(_STAY_IDLE)
                    self._idle.add(connection)
                    connection.recv(1)
                self._idle.discard(connection)


class IdleConnection:
    """The member's system holds this connection, whatever its GIL does, and ends it when the member dies.

    A probe cannot show a death on Windows, where a closed port is silent or slow to refuse.
    """

    def __init__(self, member_id: str, endpoint: Endpoint, on_reset: Callable[[], None]) -> None:
        self.is_open = True  # or being opened
        self._connection: socket.socket | None = None
        start_thread(partial(self._hold, member_id, endpoint, on_reset), "rdzv-idle-connection")

    def close(self) -> None:
        self.is_open = False
        if self._connection:
            _hang_up(self._connection)

    def _hold(self, member_id: str, endpoint: Endpoint, on_reset: Callable[[], None]) -> None:
        received = b""
        with suppress(OSError):  # a connection that times out proves no death
            with suppress(ConnectionError), socket.create_connection(endpoint, timeouts.keep_alive) as connection:
                self._connection = connection
                _keep_alive(connection)
                connection.sendall(_STAY_IDLE)
                while self.is_open and len(received) < MOST_ANSWER_BYTES and (piece := connection.recv(256)):
                    received += piece
            if self.is_open and member_id.encode() in received and received.endswith(_STAY_IDLE):
                on_reset()
        self.is_open = False


def _keep_alive(connection: socket.socket) -> None:
    """The system's own probes keep a router from forgetting the connection, and end it if the other side has."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # the second is macOS's name for the first
        with suppress(AttributeError, OSError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), timeouts.keep_alive)


def _hang_up(connection: socket.socket) -> None:
    """Unlike `close`, this wakes a thread that waits on it, and holds for the copies in forked loaders."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Reply(NamedTuple):
    failure: ProbeFailure | None
    note: str | None = None
    seconds: float = 0.0  # of the round trip
    bytes_per_second: float = 0.0


def probe(
    member_id: str, endpoint: Endpoint, timeout: float, timing_seconds: float = 0, both_ways: bool = False
) -> Reply:
    """An answer from anyone else counts as a refusal. The link is timed towards here, or `both_ways` at once."""
    started = time.perf_counter()
    try:
        with socket.create_connection(endpoint, timeout) as connection:
            seconds = time.perf_counter() - started
            answerer, note = json.loads(connection.recv(MOST_ANSWER_BYTES))
            if answerer != member_id:
                return Reply("refused")
            if not timing_seconds:
                return Reply(None, note, seconds)
            if both_ways:
                return Reply(None, note, seconds, _time_echo(connection, timing_seconds, seconds))
            connection.sendall(_SEND_ZEROS)
            return Reply(None, note, seconds, bytes_per_second(connection.recv, timing_seconds))
    except (ConnectionError, ValueError, TypeError):  # a process that is dying may accept, and say nothing
        return Reply("refused")
    except OSError as error:
        return Reply("no route" if error.errno in _NO_ROUTE else "silent")


def _time_echo(connection: socket.socket, seconds: float, round_trip: float) -> float:
    """Bursts that double. A flood would overfill the router's queue, and take a second to recover from the loss."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(_ECHO)
    rates: list[float] = []
    size, until = FIRST_BURST_BYTES, time.perf_counter() + seconds
    while len(rates) < FEWEST_BURSTS or time.perf_counter() < until:
        started, missing = time.perf_counter(), size
        in_background(partial(connection.sendall, bytes(size)), "rdzv-echo")
        while missing:
            if not (piece := connection.recv(ECHO_BYTES)):
                raise ConnectionResetError
            missing -= len(piece)
        took = time.perf_counter() - started
        if took < SHORTEST_BURST_SECONDS + 2 * round_trip and size < LARGEST_BURST_BYTES:
            size *= 2
        else:
            rates.append(size / max(took - round_trip, took / 2))
    return statistics.median(rates)
