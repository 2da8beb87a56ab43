"""What each node and worker keeps in etcd for `rdzv status`. Nobody watches these keys, so they cost little."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

from pydantic import AfterValidator, BaseModel, TypeAdapter, ValidationError

from rdzv.base.console import plain_name
from rdzv.base.errors import RdzvError
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.client.etcd import Etcd
from rdzv.membership.session import POLL_SECONDS, Session

PREFIX = "/rdzv/beacons/v1/"
INTERVAL_SECONDS = 1

Name = Annotated[str, AfterValidator(plain_name)]


class Gpu(BaseModel, frozen=True):
    name: Name
    memory_used_mb: float | None = None
    memory_mb: float | None = None
    celsius: float | None = None


class Machine(BaseModel, frozen=True):
    name: Name
    address: Name
    system: Name
    memory_used_mb: float
    memory_mb: float
    gpus: list[Gpu]


class NodeReport(BaseModel, frozen=True):
    node: str
    rdzv_id: str
    machine: Machine
    waiting: str


class WorkerReport(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    node: str
    run: Name
    step: int
    steps: int
    loss: float | None
    seconds_per_step: float | None
    share: float  # of the recent steps' samples
    samples_per_second: float
    is_in_group: bool
    waiting: str
    standby: str = ""  # why its node does not train
    has_stopped: bool = False  # with no peer known to train on, so `step` is where the run stopped
    is_leaving: bool = False  # it has given up its seat, and is still saving or sending


_EITHER: TypeAdapter[NodeReport | WorkerReport] = TypeAdapter(NodeReport | WorkerReport)


def keep_reporting(session: Session, read: Callable[[], NodeReport | WorkerReport]) -> None:
    """Until the session closes. The key goes with its lease."""

    def run() -> None:
        while not session.closed.is_set():
            with suppress(RdzvError):
                if session.lease:
                    session.mirror.etcd.put(
                        PREFIX + session.member.id, read().model_dump_json().encode(), session.lease
                    )
            session.closed.wait(INTERVAL_SECONDS if session.lease else POLL_SECONDS)

    start_thread(run, "rdzv-report")


@contextmanager
def reporting_departure(
    etcd: Etcd, member_id: str, read: Callable[[], WorkerReport], is_ordered: bool
) -> Iterator[None]:
    """A worker closes its session before it saves. This report covers that time, and outlives it for `rdzv stop`."""
    key, left = f"{PREFIX}{member_id}/departure", threading.Event()

    def show(is_leaving: bool) -> None:
        report = read().model_copy(update={"is_leaving": is_leaving})
        with suppress(RdzvError):
            etcd.put(
                key,
                report.model_dump_json().encode(),
                etcd.grant(timeouts.leaver_lease if is_leaving else timeouts.stopped_lease),
            )

    def run() -> None:
        while not left.wait(INTERVAL_SECONDS):
            show(is_leaving=True)

    show(is_leaving=True)  # before a spare can take the seat
    thread = start_thread(run, "rdzv-departure")
    try:
        yield
    finally:
        left.set()
        thread.join()
        if is_ordered:
            show(is_leaving=False)
        else:
            with suppress(RdzvError):
                etcd.delete(key)


def step_on_its_way(etcd: Etcd, run: str) -> int:
    """The highest step that a worker of this run is still saving or sending as it leaves, or 0."""
    leavers = [each for each in read_reports(etcd)[1] if each.run == run and each.has_stopped and each.is_leaving]
    return max((each.step for each in leavers), default=0)


def read_reports(etcd: Etcd) -> tuple[list[NodeReport], list[WorkerReport]]:
    found = []
    for entry in etcd.read(PREFIX)[0].values():
        with suppress(ValidationError):
            found.append(_EITHER.validate_json(entry.value))
    return [each for each in found if isinstance(each, NodeReport)], [
        each for each in found if isinstance(each, WorkerReport)
    ]
