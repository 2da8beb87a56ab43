"""Asking a peer directly how it is.

A wait for a peer that is slow, dead, cut off or hung looks the same to Gloo. A probe tells them apart, at once
where the peer's system still answers, and also while the coordinator is away.
"""

import json
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from rdzv.addresses import Endpoint
from rdzv.replica.watchdog import Activity

INTERVAL_SECONDS = 0.2
TIMEOUTS_SECONDS = (1, 1, 2, 3, 4)  # they grow, as a crowded link answers late; then the peer is unreachable


@dataclass(frozen=True)
class Finding:
    state: Literal["well", "hung", "gone", "silent", "unreachable"]
    asked_at: float
    abandoned: str | None = None  # the last generation that the peer found broken
    silences: int = 0


class Responder:
    def __init__(self, member_id: str, address: str, status: Callable[[], tuple[Activity, str | None]]) -> None:
        """`status` says what this worker is doing, and which generation it abandoned last."""
        self._id = member_id
        self._status = status
        # On every adapter: a worker on the coordinator's machine knows itself only as loopback.
        self._listener = socket.create_server(("", 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._keep_answering, name="rdzv-responder", daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _keep_answering(self) -> None:
        while self._listener.fileno() != -1:
            with suppress(OSError), self._listener.accept()[0] as connection:
                connection.sendall(json.dumps([self._id, *self._status()]).encode())


class Prober:
    def __init__(self, is_hung: Callable[[Activity], bool]) -> None:
        self._is_hung = is_hung
        self._findings: dict[str, Finding] = {}
        self._asking: set[str] = set()

    def ask(self, member_id: str, endpoint: Endpoint, since: float) -> Finding | None:
        """The latest finding, if it is from after `since`. Never waits; a new probe goes out behind it."""
        finding = self._findings.get(member_id)
        if finding and finding.asked_at < since:
            finding = None
        if member_id not in self._asking:
            self._asking.add(member_id)
            arguments = [member_id, endpoint, finding.silences if finding else 0]
            threading.Thread(target=self._probe, args=arguments, name="rdzv-probe", daemon=True).start()
        return finding

    def _probe(self, member_id: str, endpoint: Endpoint, silences: int) -> None:
        asked_at = time.monotonic()
        timeout = TIMEOUTS_SECONDS[min(silences, len(TIMEOUTS_SECONDS) - 1)]
        try:
            with socket.create_connection(endpoint, timeout) as connection:
                answerer, activity, abandoned = json.loads(connection.recv(1024))
            hung = self._is_hung(Activity(*activity))
            finding = Finding("gone" if answerer != member_id else "hung" if hung else "well", asked_at, abandoned)
        except ConnectionRefusedError:
            finding = Finding("gone", asked_at)
        except (OSError, ValueError, TypeError) as error:
            if not isinstance(error, ConnectionResetError | ValueError):  # those come from a process that is dying
                time.sleep(max(0, asked_at + timeout - time.monotonic()))  # "no route" must not count faster
            gave_up = silences + 1 >= len(TIMEOUTS_SECONDS)
            finding = Finding("unreachable" if gave_up else "silent", asked_at, silences=silences + 1)
        self._findings[member_id] = finding
        time.sleep(max(0, asked_at + INTERVAL_SECONDS - time.monotonic()))
        self._asking.discard(member_id)
