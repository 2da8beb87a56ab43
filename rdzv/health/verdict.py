"""The one place that decides whether a worker is dead, silent or hung. These are pure functions of the evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rdzv.base.timeouts import timeouts
from rdzv.health.pulse import IN_LIBRARY, Activity, Work
from rdzv.membership.records import Fault

SLACK = 10  # work may take so many times the longest that it has taken
DEADLINES_BEFORE_EXIT = 6

ProbeResult = Literal["well", "gone", "silent", "unreachable"]


class Durations(NamedTuple):
    """How many seconds one kind of work has taken on this worker."""

    first: float
    longest: float | None = None  # since then


History = Mapping[Work, Durations]


@dataclass(frozen=True)
class PeerEvidence:
    id: str
    name: str
    probe: ProbeResult | None = None  # None: no probe has ended yet
    activity: Activity | None = None  # a peer tells of its work only once that has lasted
    lease_has_lapsed: bool = False
    has_given_up: bool = False  # on this generation


@dataclass(frozen=True)
class Evidence:
    """What a worker knows while it waits for its peers."""

    waited_seconds: float
    peers: Sequence[PeerEvidence]
    history: History
    is_direct: bool = True  # else the group goes through the coordinator, and peers need not reach each other
    is_replaced: bool = False  # etcd shows that this generation is over
    is_leaving: bool = False
    moved: str | None = None  # the name of a member whose address has changed
    coordinator_silent_seconds: float = 0
    relay_is_unreachable: bool = False
    leases_count: bool = True  # they do not just after a break in etcd, when every lease may have lapsed


class Verdict(NamedTuple):
    """The generation is over."""

    reason: str
    blames: Mapping[str, Fault] = {}  # by member id; these get no seat in the next one


def judge(evidence: Evidence) -> Verdict | None:
    """None: keep waiting. A slow peer, a slow link, and a coordinator that is away are no faults."""
    if evidence.is_replaced:
        return Verdict("the others have regrouped")
    if evidence.is_leaving and evidence.waited_seconds > timeouts.leaver_wait:
        return Verdict("this worker is leaving")
    if not evidence.is_direct and evidence.coordinator_silent_seconds > timeouts.relay_silence:
        return Verdict("the coordinator has gone silent")
    if not evidence.is_direct and evidence.relay_is_unreachable:
        return Verdict("this worker cannot reach the relay")
    if evidence.moved:
        return Verdict(f"{evidence.moved} has a new address")
    for peer in evidence.peers:
        if verdict := _judge_peer(peer, evidence):
            return verdict
    return None


def _judge_peer(peer: PeerEvidence, evidence: Evidence) -> Verdict | None:
    if is_hung(peer.activity, evidence.history):
        return Verdict(f"{peer.name} hangs in its own code", {peer.id: "hung"})
    if peer.probe == "gone":
        return Verdict(f"{peer.name} is gone", {peer.id: "gone"})
    if peer.probe == "unreachable" and evidence.is_direct:
        return Verdict(f"{peer.name} cannot be reached")
    # A lapsed lease alone may mean only that the peer cannot reach the coordinator.
    is_confirmed = peer.probe == "silent" if evidence.is_direct else evidence.leases_count
    if peer.lease_has_lapsed and is_confirmed:
        return Verdict(f"{peer.name} has gone silent")
    if peer.has_given_up:
        return Verdict(f"{peer.name} lost a peer")
    return None


def is_hung(peer: Activity | None, history: History) -> bool:
    """A peer that does something for the first time has learnt no deadline, so our own first time sets it."""
    if peer is None or peer.work == IN_LIBRARY:  # a library may be waiting for some other worker
        return False
    if peer.is_first_time and peer.work and (own := history.get(peer.work)):
        return peer.seconds > max(timeouts.hang_first_time_with_peer, SLACK * own.first)
    return peer.seconds > peer.deadline


def deadline(work: Work | None, history: History) -> float:
    """The seconds after which this worker's own work is overdue."""
    if work is None:  # only one unbroken hold of the GIL is timed then
        return timeouts.hang_first_time_with_peer
    if work not in history:
        return timeouts.hang_first_time_in_library if work == IN_LIBRARY else timeouts.hang_first_time
    # Setting up comes again hours later, when what it reads has left the caches.
    shortest = {"setting up": timeouts.hang_first_time_with_peer, IN_LIBRARY: timeouts.hang_in_library}
    first, longest = history[work]
    return max(shortest.get(work, timeouts.hang), SLACK * (first if longest is None else longest))


def judge_own_work(
    activity: Activity, *, was_dropped: bool, run_has_ended: bool
) -> Literal["well", "overdue", "must exit"]:
    """An overdue worker says where it is, and may still come back. It must exit once nobody waits for it any more."""
    if activity.seconds <= activity.deadline:
        return "well"
    if run_has_ended or (was_dropped and activity.seconds > DEADLINES_BEFORE_EXIT * activity.deadline):
        return "must exit"
    return "overdue"
