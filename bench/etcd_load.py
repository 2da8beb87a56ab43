"""What forming and regrouping cost etcd, by its own counters, with members that are threads and train nothing."""

import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from rdzv.base.errors import GenerationBroken
from rdzv.client.access import Access
from rdzv.client.etcd import Etcd
from rdzv.membership.generation_store import GenerationStore
from rdzv.membership.mirror import EtcdMirror
from rdzv.membership.records import Member
from rdzv.membership.session import Session
from tests.harness.lab import Lab

LEASE_SECONDS = 30  # the members share one interpreter, which would starve short leases


def _counters(access: Access) -> tuple[int, int]:
    """Requests other than heartbeats, and watch events sent."""
    text = access.request("etcd", access.endpoints[0], "GET", "/metrics", timeout=5).data.decode()
    requests = re.findall(r'^grpc_server_started_total\{.*grpc_type="unary"\} (\S+)', text, re.MULTILINE)
    events = re.findall(r"^etcd_debugging_mvcc_events_total (\S+)", text, re.MULTILINE)
    return int(sum(map(float, requests))), int(sum(map(float, events)))


def _meet(session: Session, size: int) -> None:
    while True:
        generation = session.next_generation(lambda: len(session.view.members) >= size, bool, lambda _: None)
        assert generation is not None
        try:
            GenerationStore(session, generation, partial(session.check_forming, generation)).exchange("ready")
        except GenerationBroken:
            continue
        assert len(generation.members) == size
        return


def _measure(access: Access, size: int) -> list[tuple[float, int, int]]:
    def enter(number: int) -> Session:
        mirror = EtcdMirror(Etcd(Access(**access.model_dump())), f"bench-{size}")
        member = Member(id=f"{number:03}", node=f"{number}", name=f"{number}", address="127.0.0.1", max_nodes=size)
        return Session(mirror, "nodes", member, LEASE_SECONDS)

    results = []
    sessions: list[Session] = []
    with ThreadPoolExecutor(size) as pool:
        for _ in ("form", "regroup"):
            before, started = _counters(access), time.perf_counter()
            if sessions:
                sessions.pop().close()
            else:
                sessions = list(pool.map(enter, range(size)))
            list(pool.map(partial(_meet, size=len(sessions)), sessions))
            seconds, after = time.perf_counter() - started, _counters(access)
            results.append((seconds, after[0] - before[0], after[1] - before[1]))
    for session in sessions:
        session.close()
    return results


def run() -> None:
    print("| Members | Change | Seconds | Requests | Requests per member | Watch events |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        try:
            lab.serve()
            for size in (8, 64):
                results = _measure(lab.access(), size)
                for change, (seconds, requests, events) in zip(("form", "one leaves"), results, strict=True):
                    print(f"| {size} | {change} | {seconds:.2f} | {requests} | {requests / size:.1f} | {events} |")
        finally:
            lab.close()
