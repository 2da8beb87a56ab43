"""Knocking at peers' doors, again and again, behind the caller's back.

A wait for a peer that is slow, dead or cut off looks the same to Gloo. A probe tells them apart, at once where the
peer's system still answers, and also while the coordinator is away.
"""

import threading
import time
from dataclasses import dataclass
from typing import Literal

from rdzv.addresses import Endpoint
from rdzv.network.door import Failure, knock

INTERVAL_SECONDS = 0.2
TIMEOUTS_SECONDS = (1, 1, 2, 3, 4)  # they grow, as a crowded link answers late; then the peer is unreachable


@dataclass(frozen=True)
class Finding:
    state: Literal["well", "gone", "silent", "unreachable"]
    asked_at: float
    failure: Failure | None = None
    abandoned: str | None = None  # the last generation that the peer found broken
    silences: int = 0


class Prober:
    def __init__(self) -> None:
        self.latest: dict[str, Finding] = {}
        self.acquainted: set[str] = set()  # only a door that has answered before shows a death by refusing
        self._asking: set[str] = set()

    def ask(self, member_id: str, endpoint: Endpoint, since: float) -> Finding | None:
        """The latest finding, if it is from after `since`. Never waits; a new probe goes out behind it."""
        finding = self.latest.get(member_id)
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
        reply = knock(member_id, endpoint, timeout)
        if reply.failure is None:
            self.acquainted.add(member_id)
            finding = Finding("well", asked_at, abandoned=reply.note)
        elif reply.failure == "refused":
            finding = Finding("gone" if member_id in self.acquainted else "unreachable", asked_at, reply.failure)
        else:
            time.sleep(max(0, asked_at + timeout - time.monotonic()))  # "no route" must not count faster
            gave_up = silences + 1 >= len(TIMEOUTS_SECONDS)
            finding = Finding("unreachable" if gave_up else "silent", asked_at, reply.failure, silences=silences + 1)
        self.latest[member_id] = finding
        time.sleep(max(0, asked_at + INTERVAL_SECONDS - time.monotonic()))
        self._asking.discard(member_id)
