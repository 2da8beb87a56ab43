"""A live local copy of one rendezvous id's keys in etcd, so that reading never waits for the network."""

import threading
import time
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from rdzv.base.console import Waiting
from rdzv.base.errors import RdzvError
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.client.etcd import Entry, Etcd, Watch
from rdzv.membership.records import Generation, Member, Role, View

PROTOCOL = "v1"
RETRY_SECONDS = 0.2

Record = TypeVar("Record", bound=BaseModel)


def order_to_leave(etcd: Etcd, rdzv_id: str, node: str) -> None:
    """It names one start of one node, so it cannot hit a later one."""
    etcd.put(f"{_prefix(rdzv_id)}leave/{node}", b"", etcd.grant(timeouts.stop_order))


def is_order_open(etcd: Etcd, rdzv_id: str, node: str) -> bool:
    """A node removes its order as it exits. One that has only gone silent cannot."""
    return bool(etcd.read(f"{_prefix(rdzv_id)}leave/{node}")[0])


class EtcdMirror:
    """The keys: `leave/NODE`, and for each role `ROLE/members/ID`, `ROLE/generation`, `ROLE/roll-call/GENERATION`."""

    def __init__(self, etcd: Etcd, rdzv_id: str) -> None:
        self.etcd = etcd
        self.prefix = _prefix(rdzv_id)
        self._entries = etcd.read(self.prefix)[0]  # replaced on each change, so readers need no lock
        self._views: dict[Role, tuple[dict[str, Entry], View]] = {}
        self._leavers: set[str] = set()
        self._changed = threading.Event()
        self._closed = threading.Event()
        self._watch: Watch | None = None
        start_thread(self._follow, "rdzv-mirror")

    def entry(self, key: str) -> Entry | None:
        return self._entries.get(self.prefix + key)

    def must_leave(self, node: str) -> bool:
        """Once seen, an order holds even if etcd is wiped."""
        if self.entry(f"leave/{node}"):
            self._leavers.add(node)
        return node in self._leavers

    def confirm_leaving(self, node: str) -> None:
        """etcd may be restarting just now, and then `rdzv stop` would take this node for a silent one."""
        deadline, waiting = time.monotonic() + timeouts.stop_confirmation, Waiting(quiet_seconds=0)
        while self.must_leave(node) and time.monotonic() < deadline:
            with suppress(RdzvError):
                return self.etcd.delete(f"{self.prefix}leave/{node}")
            waiting.because(
                f"Cannot confirm the stop, as etcd does not answer. Trying for {timeouts.stop_confirmation} s."
            )
            time.sleep(RETRY_SECONDS)
        return None

    def view(self, role: Role) -> View:
        entries = self._entries
        source, view = self._views.get(role, (None, None))
        if view is None or source is not entries:
            folder = f"{self.prefix}{role}/members/"
            arrivals = sorted((entry.created, entry.value) for key, entry in entries.items() if key.startswith(folder))
            members = [_parse(Member, value) for _, value in arrivals]
            last = entries.get(f"{self.prefix}{role}/generation", Entry(b"", 0, 0))
            view = View({m.id: m for m in members if m}, _parse(Generation, last.value), last.modified)
            self._views[role] = entries, view
        return view

    def wait_for_change(self, seconds: float) -> None:
        self._changed.wait(seconds)
        self._changed.clear()

    def publish(self, role: Role, member: Member, lease: int) -> None:
        self.etcd.put(f"{self.prefix}{role}/members/{member.id}", member.model_dump_json().encode(), lease)

    def remove(self, role: Role, member_id: str) -> None:
        self.etcd.delete(f"{self.prefix}{role}/members/{member_id}")

    def replace(self, role: Role, view: View, generation: Generation) -> bool:
        """Write the generation, unless another member has written one since `view`."""
        return self.etcd.swap(f"{self.prefix}{role}/generation", generation.model_dump_json().encode(), view.revision)

    def mark_broken(self, role: Role, view: View) -> None:
        if view.generation and view.generation.state == "open":
            self.replace(role, view, view.generation.model_copy(update={"state": "broken"}))

    def reconnect(self) -> None:
        """Read everything anew. A watch whose other end has vanished would stay silent for ever."""
        if watch := self._watch:
            watch.cancel()

    def close(self) -> None:
        self._closed.set()
        self.reconnect()

    def _follow(self) -> None:
        while not self._closed.is_set():
            with suppress(RdzvError):  # the heartbeat reports trouble with etcd
                entries, revision = self.etcd.read(self.prefix)
                self._show(entries)
                self._watch = self.etcd.watch(self.prefix, revision)
                if self._closed.is_set():
                    self._watch.cancel()
                for changes in self._watch:
                    self._show({key: entry for key, entry in (self._entries | dict(changes)).items() if entry})
            self._closed.wait(RETRY_SECONDS)

    def _show(self, entries: dict[str, Entry]) -> None:
        self._entries = entries
        self._changed.set()


def _prefix(rdzv_id: str) -> str:
    return f"/rdzv/{PROTOCOL}/{quote(rdzv_id, safe='')}/"


@lru_cache(maxsize=512)
def _parse(kind: type[Record], value: bytes) -> Record | None:
    try:
        return kind.model_validate_json(value)
    except ValidationError:
        return None
