"""A small TCP port at which a member says who it is. It shows what a connection for Gloo would meet."""

import errno
import json
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

from rdzv.addresses import Endpoint

Failure = Literal["refused", "silent", "no route"]

MOST_VISITORS = 16
LONGEST_VISIT_SECONDS = 2
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, 10051, 10065)  # the last two are Windows' own


class Door:
    """Anyone may knock, and learns a random id and `note`. A visitor that sends a byte gets zeros, to time the link."""

    def __init__(self, member_id: str, address: str, note: Callable[[], str | None] = lambda: None) -> None:
        self._id = member_id
        self._note = note
        self._room = threading.Semaphore(MOST_VISITORS)
        # On every adapter: a worker on the coordinator's machine knows itself only as loopback.
        self._listener = socket.create_server(("", 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._keep_answering, name="rdzv-door", daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _keep_answering(self) -> None:
        while self._listener.fileno() != -1:
            with suppress(OSError), self._listener.accept()[0] as connection:
                connection.sendall(json.dumps([self._id, self._note()]).encode())
                if self._room.acquire(blocking=False):
                    threading.Thread(target=self._entertain, args=[connection.dup()], daemon=True).start()

    def _entertain(self, connection: socket.socket) -> None:
        until = time.monotonic() + LONGEST_VISIT_SECONDS
        with suppress(OSError), connection:
            connection.settimeout(LONGEST_VISIT_SECONDS)
            wants_zeros = connection.recv(1)
            while wants_zeros and time.monotonic() < until:
                connection.sendall(bytes(64 << 10))
        self._room.release()


class Reply(NamedTuple):
    failure: Failure | None
    note: str | None = None
    seconds: float = 0.0  # of the round trip
    bytes_per_second: float = 0.0


def knock(member_id: str, endpoint: Endpoint, timeout: float, timing_seconds: float = 0) -> Reply:
    """An answer from anyone else counts as a refusal."""
    started = time.perf_counter()
    try:
        with socket.create_connection(endpoint, timeout) as connection:
            seconds = time.perf_counter() - started
            answerer, note = json.loads(connection.recv(256))
            if answerer != member_id:
                return Reply("refused")
            if timing_seconds:
                connection.sendall(b"0")
            return Reply(None, note, seconds, speed_of(connection.recv, timing_seconds) if timing_seconds else 0)
    except (ConnectionError, ValueError, TypeError):  # a process that is dying may accept, and say nothing
        return Reply("refused")
    except OSError as error:
        return Reply("no route" if error.errno in _NO_ROUTE else "silent")


def speed_of(read: Callable[[int], bytes], seconds: float) -> float:
    """Bytes a second. The first third is left out, in which TCP gathers speed."""
    for span in (seconds / 3, 2 * seconds / 3):
        started, total = time.perf_counter(), 0
        while (piece := read(32 << 10)) and time.perf_counter() - started < span:
            total += len(piece)
    return (total + len(piece)) / (time.perf_counter() - started)
