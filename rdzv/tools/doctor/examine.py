"""Every check in order, each with a deadline."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import closing

from rdzv.base.console import Waiting
from rdzv.base.errors import NotPaired, RdzvError, Unreachable
from rdzv.base.threads import in_background
from rdzv.base.timeouts import timeouts
from rdzv.client.access import Access
from rdzv.client.etcd import Etcd
from rdzv.client.http_client import unreachable
from rdzv.client.hub import Hub
from rdzv.client.pairing.discovery import NoHub, discover, given_access
from rdzv.formats.hub_messages import HubInfo
from rdzv.health.presence import Presence
from rdzv.membership.session import new_id
from rdzv.tools.doctor import machine
from rdzv.tools.doctor.coordinator import etcd_checks, hub_checks
from rdzv.tools.doctor.links import link_checks, links_of, names_of, version_checks
from rdzv.tools.doctor.results import Check, Health, Link, failed, failed_with, passed, warning


def check_health(endpoint: str | None = None, *, nodes: int = 0, rdzv_conf: str = "") -> Health:
    """Check this machine, the coordinator at `endpoint`, and the links between the PCs that are on it.

    Those are the nodes of its live runs, and the PCs on which this is running. With `nodes`, wait for so many.
    """
    torch = in_background(machine.torch, "rdzv-torch")
    examination = _Examination(nodes, torch)
    checks: list[Check] = []
    try:
        checks.extend(examination.checks(given_access(endpoint, rdzv_conf)))
    except RdzvError as error:
        checks.append(failed_with(examination.stage, error))
    own = [machine.python(), _wait_for_torch(torch), machine.own_disk(), machine.host_name()]
    return Health(checks=own + checks, links=examination.links)


class _Examination:
    def __init__(self, nodes: int, torch: Future[Check]) -> None:
        self._nodes = nodes
        self._torch = torch
        self.stage = "etcd"  # what an error is put down to
        self.links: list[Link] = []

    def checks(self, given: Access) -> Iterator[Check]:
        try:
            etcd = Etcd(in_background(lambda: discover(given), "rdzv-discover").result(timeouts.doctor_connect))
        except TimeoutError as error:
            raise unreachable("etcd", given.endpoints[0], error) from error
        except NotPaired:
            self.stage = "pairing"
            raise
        except Unreachable as error:
            self.stage = "hub" if isinstance(error, NoHub) else "etcd"
            yield from machine.route_towards(given.endpoints[0].host)
            raise
        yield _security(etcd.access)
        of_etcd = etcd_checks(etcd)
        yield from of_etcd
        if any(check.state == "failed" for check in of_etcd):
            return
        self.stage = "hub"
        hub = Hub.beside(etcd)
        hub_info = hub.greet() if hub else None
        yield from hub_checks(hub.endpoint if hub else etcd.endpoint, hub_info)
        self.stage = "address"
        with closing(Presence(etcd, new_id(), hub, hub_info)) as presence:
            yield machine.address(presence.member, hub_info.seen_as if hub_info else None)
            self.stage = "links"
            yield from self._survey(presence, hub_info)

    def _survey(self, presence: Presence, hub_info: HubInfo | None) -> Iterator[Check]:
        surveys, started, waiting = presence.surveys, time.monotonic(), Waiting()
        if is_a_pc := presence.member.place.route != "on the coordinator":
            presence.join_surveys()
        _wait_for_torch(self._torch)  # which would slow the timing down

        besides = "" if is_a_pc else ", besides this coordinator"

        def gathered() -> int:
            return max(len(surveys.present()), len(survey.members) if (survey := surveys.fresh()) else 0)

        while (waited := time.monotonic() - started) < timeouts.doctor_gathering or gathered() < self._nodes:
            if waited > timeouts.doctor_longest_gathering:
                yield failed("links", f"only {gathered()} of {self._nodes} PCs came", "Run this on each of them.")
                break
            if gathered() < self._nodes:
                waiting.because(f"{gathered()} of {self._nodes} PCs are here{besides}. Run this on the others.")
            time.sleep(0.1)
        names = {member.id: member.name for member in surveys.present()}
        survey = surveys.conduct()
        findings = surveys.findings(survey)
        everyone = list(findings.values())
        self.links = links_of(everyone)
        machines = {name: findings[id_].member.identity.adjustable for id_, name in names_of(everyone).items()}
        yield from version_checks(machines, hub_info.versions if hub_info else None)
        yield from link_checks(everyone, [name for id_, name in names.items() if id_ not in findings], bool(hub_info))
        if later := surveys.fresh():
            surveys.wait_for(later)  # another doctor may need our probe server


def _wait_for_torch(torch: Future[Check]) -> Check:
    waiting = Waiting(quiet_seconds=5)
    while not wait([torch], 0.1).done:
        waiting.because(f"Waiting for torch to start, for up to {timeouts.doctor_torch} s.")
    return torch.result()


def _security(access: Access) -> Check:
    if access.server_name:
        return passed("pairing", "this machine is paired, and talks to the coordinator over mutual TLS")
    if access.protocol == "https":
        return passed("pairing", "TLS, with your own certificates")
    return warning(
        "pairing", "none: anyone on this network can read and change the runs", "`make etcd` without --open is closed."
    )
