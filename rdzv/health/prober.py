"""Probing peers again and again, on other threads than the caller's.

A wait for a peer that is slow, dead or cut off looks the same to Gloo. A probe tells them apart, also while the
coordinator is away. A death shows at once, on the idle connection that is kept open to each peer that has answered.
"""

import time
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from rdzv.base.addresses import Endpoint
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.health.probe_server import IdleConnection, ProbeFailure, Reply, probe
from rdzv.health.verdict import ProbeResult


class Target(NamedTuple):
    """The way to a peer. What was found holds only while none of this changes."""

    id: str
    endpoint: Endpoint
    node: str
    node_endpoint: Endpoint
    own_address: str


@dataclass(frozen=True)
class Finding:
    state: ProbeResult
    target: Target
    asked_at: float
    failure: ProbeFailure | None = None
    abandoned: str | None = None  # the last generation that the peer found broken
    silences: int = 0
    is_from_node: bool = False  # the peer's torchrun has answered for it


class Prober:
    def __init__(self) -> None:
        self.latest: dict[str, Finding] = {}
        self.died_at: dict[str, float] = {}  # until the peer answers, or the caller has its doubts
        self._connections: dict[str, tuple[Target, IdleConnection]] = {}
        self._asking: set[str] = set()
        self._closed = False

    def ask(self, target: Target, since: float) -> Finding | None:
        """A death, or the latest finding if it is from after `since`. Never waits; a new probe goes out behind it."""
        finding = self.latest.get(target.id)
        if finding and (finding.asked_at < since or finding.target != target):
            finding = None
        if target.id not in self._asking:
            self._asking.add(target.id)
            start_thread(partial(self._probe, target, finding), "rdzv-probe")
        died_at = self.died_at.get(target.id)
        return Finding("gone", target, died_at, "refused") if died_at else finding

    def answers(self, target: Target) -> bool:
        finding = self.latest.get(target.id)
        return bool(finding and finding.state == "well" and finding.target == target and target.id not in self.died_at)

    def close(self) -> None:
        self._closed = True
        while self._connections:
            self._connections.popitem()[1][1].close()

    def _probe(self, target: Target, last: Finding | None) -> None:
        """A worker cannot answer while a call holds its GIL, so after a silence its torchrun is asked in turn."""
        asked_at, silences = time.monotonic(), last.silences if last else 0
        timeout = timeouts.probes[min(silences, len(timeouts.probes) - 1)]
        asks_node = bool(last and (last.is_from_node or silences % 2)) and target.id not in self.died_at
        reply = _ask_node(target, timeout) if asks_node else probe(target.id, target.endpoint, timeout)
        if reply.failure is None:
            if asked_at > self.died_at.get(target.id, asked_at):
                self.died_at.pop(target.id, None)
            self._keep_connection(target)
            finding = Finding("well", target, asked_at, abandoned=reply.note, is_from_node=asks_node)
        elif reply.failure == "refused" and not self._has_connection(target):
            finding = Finding("unreachable", target, asked_at, reply.failure)
        else:
            time.sleep(max(0, asked_at + timeout - time.monotonic()))  # "no route" must not count faster
            gave_up = silences + 1 >= len(timeouts.probes)
            state: ProbeResult = "unreachable" if gave_up else "silent"
            finding = Finding(state, target, asked_at, reply.failure, silences=silences + 1)
        self.latest[target.id] = finding
        time.sleep(max(0, asked_at + timeouts.probe_interval - time.monotonic()))
        self._asking.discard(target.id)

    def _has_connection(self, target: Target) -> bool:
        kept = self._connections.get(target.id)
        return bool(kept and kept[0] == target and kept[1].is_open)

    def _keep_connection(self, target: Target) -> None:
        if self._has_connection(target):
            return
        if outdated := self._connections.get(target.id):
            outdated[1].close()
        if not self._closed:
            self._connections[target.id] = (
                target,
                IdleConnection(target.id, target.endpoint, partial(self._on_reset, target)),
            )

    def _on_reset(self, target: Target) -> None:
        """A router that has forgotten the connection resets it too, but then the peer still answers."""
        if probe(target.id, target.endpoint, timeouts.confirm_death).failure:
            self.died_at[target.id] = time.monotonic()
        elif kept := self._connections.get(target.id):
            kept[1].close()
            self._keep_connection(target)


def _ask_node(target: Target, timeout: float) -> Reply:
    reply = probe(target.node, target.node_endpoint, timeout)
    if target.id in str(reply.note).split():
        return Reply(None)
    return Reply("no route" if reply.failure == "no route" else "silent")
