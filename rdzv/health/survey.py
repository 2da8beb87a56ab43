"""Who reaches whom. Every node of any run, and every doctor while it runs, registers under one prefix in etcd.

A survey is a generation under that prefix. Each of its members probes the others, times its links when its turn
comes, and writes its findings.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from pydantic import BaseModel

from rdzv.base.errors import RdzvError
from rdzv.base.link_timing import bytes_per_second, round_trip_seconds
from rdzv.base.threads import in_background, start_thread
from rdzv.base.timeouts import timeouts
from rdzv.client.etcd import Etcd
from rdzv.client.hub import Hub
from rdzv.health.causes import probe_endpoint
from rdzv.health.probe_server import Reply, probe
from rdzv.membership.mirror import EtcdMirror
from rdzv.membership.records import Generation, Member
from rdzv.membership.session import POLL_SECONDS, Session, new_id

SURVEY_ID = "/survey"  # no run can have this name
HUB = "hub"  # in the place of a member's id


class Findings(BaseModel):
    member: Member
    replies: dict[str, Reply]


def probe_all(me: Member, peers: Sequence[Member], coordinator_host: str) -> dict[str, Reply]:
    calls = {
        peer.id: partial(probe, peer.id, probe_endpoint(peer, me, coordinator_host), timeouts.survey_probe)
        for peer in peers
    }
    running = {id_: in_background(call, "rdzv-probe") for id_, call in calls.items() if id_ != me.id}
    return {id_: future.result() for id_, future in running.items()}


class Surveys:
    def __init__(self, etcd: Etcd) -> None:
        self.mirror = EtcdMirror(etcd, SURVEY_ID)
        self._outdated = self.mirror.view("nodes").generation

    def present(self) -> list[Member]:
        """One for each machine: a doctor may run beside a node."""
        members = reversed(self.mirror.view("nodes").members.values())
        return sorted({(each.name, each.address): each for each in members}.values(), key=lambda each: each.name)

    def fresh(self) -> Generation | None:
        """The latest survey, if it began after we came."""
        latest = self.mirror.view("nodes").generation
        return None if latest == self._outdated else latest

    def findings(self, survey: Generation) -> dict[str, Findings]:
        entries = {id_: self.mirror.entry(_key(survey, id_)) for id_ in survey.members}
        return {id_: Findings.model_validate_json(entry.value) for id_, entry in entries.items() if entry}

    def awaited(self, survey: Generation) -> list[str]:
        here = self.mirror.view("nodes").members
        return [id_ for id_ in survey.members if id_ in here and not self.mirror.entry(_key(survey, id_))]

    def conduct(self) -> Generation:
        """A survey of those present. Doctors that run at the same time share one, so as not to crowd the links."""
        wanted = tuple(member.id for member in self.present())
        if (running := self.fresh()) and not set(wanted) <= set(running.members):
            self.wait_for(running)
        deadline = time.monotonic() + timeouts.survey_lease
        while not (survey := self._covering(wanted)) and time.monotonic() <= deadline:
            proposed = Generation(id=new_id(), parent=None, members=wanted)
            self.mirror.replace("nodes", self.mirror.view("nodes"), proposed)
            self.wait_until(lambda: self._covering(wanted) is not None, 1)
        if not survey:
            raise RdzvError("etcd did not take the survey.\nTry again.")
        self.wait_for(survey)
        return survey

    def wait_for(self, survey: Generation) -> None:
        self.wait_until(lambda: not self.awaited(survey), _longest_wait(survey, len(survey.members)))

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _covering(self, wanted: tuple[str, ...]) -> Generation | None:
        """The fresh survey, if it has all these members."""
        survey = self.fresh()
        return survey if survey and set(wanted) <= set(survey.members) else None


class Surveyor:
    """Takes part in every survey that names `me`, whose probe server must be running."""

    def __init__(self, surveys: Surveys, me: Member, hub: Hub | None) -> None:
        self._surveys = surveys
        self._hub = hub
        self._session = Session(surveys.mirror, "nodes", me, timeouts.survey_lease)
        self._closed = threading.Event()
        start_thread(self._await_surveys, "rdzv-surveyor")

    def close(self) -> None:
        self._closed.set()
        self._session.close()

    def _await_surveys(self) -> None:
        last = None
        while not self._closed.is_set():
            if (survey := self._surveys.fresh()) and survey != last and self._session.member.id in survey.members:
                last = survey
                with suppress(RdzvError):
                    self._take_part(survey)
            self._surveys.mirror.wait_for_change(1)

    def _take_part(self, survey: Generation) -> None:
        mirror, me, seconds = self._surveys.mirror, self._session.member, _timing_seconds(survey)
        peers = {id_: member for id_, member in self._session.view.members.items() if id_ in survey.members}
        replies = probe_all(me, list(peers.values()), mirror.etcd.endpoint.host)
        turn = survey.members.index(me.id)
        self._surveys.wait_until(lambda: self._surveys.awaited(survey)[:1] == [me.id], _longest_wait(survey, turn))
        for id_ in [id_ for id_, reply in replies.items() if not reply.failure]:
            timed = probe(
                id_, probe_endpoint(peers[id_], me, mirror.etcd.endpoint.host), timeouts.survey_probe, seconds
            )
            replies[id_] = replies[id_] if timed.failure else timed
        if self._hub:
            replies[HUB] = time_hub(self._hub, seconds)
        findings = Findings(member=me, replies=replies).model_dump_json().encode()
        mirror.etcd.put(mirror.prefix + _key(survey, me.id), findings, mirror.etcd.grant(timeouts.survey_findings))


def time_hub(hub: Hub, seconds: float) -> Reply:
    try:
        round_trip = round_trip_seconds(hub.greet)
        with hub.stream("GET", "zeros", timeouts.survey_probe) as zeros:
            return Reply(None, None, round_trip, bytes_per_second(zeros.read, seconds))
    except RdzvError:
        return Reply("silent")


def _timing_seconds(survey: Generation) -> float:
    return min(0.3, 8 / max(1, len(survey.members)) ** 2)


def _longest_wait(survey: Generation, turns: int) -> float:
    return 2 * timeouts.survey_probe + turns * (1 + len(survey.members) * _timing_seconds(survey))


def _key(survey: Generation, member_id: str) -> str:
    return f"findings/{survey.id}/{member_id}"
