"""This machine as the others see it, for a node or a doctor: its record, its probe server, and its part in surveys."""

import socket

from rdzv.base import addresses
from rdzv.base.identity import Identity
from rdzv.base.versions import versions
from rdzv.client.etcd import Etcd
from rdzv.client.hub import Hub
from rdzv.formats.hub_messages import HubInfo
from rdzv.health.probe_server import ProbeServer
from rdzv.health.survey import Surveyor, Surveys
from rdzv.membership.place import locate
from rdzv.membership.records import Member


class Presence:
    def __init__(self, etcd: Etcd, id_: str, hub: Hub | None, hub_info: HubInfo | None) -> None:
        address = addresses.own_address(etcd.endpoint.host)
        self.surveys = Surveys(etcd)
        self._hub = hub
        self.probe_server = ProbeServer(id_, address)
        self._surveyor: Surveyor | None = None
        place = locate(address, hub_info)
        self.member = Member(
            id=id_, node=id_, name=socket.gethostname(), address=address, port=self.probe_server.port, place=place
        )

    def join_surveys(self) -> None:
        member = self.member.model_copy(update={"identity": Identity(adjustable=versions())})
        self._surveyor = Surveyor(self.surveys, member, self._hub)

    def close(self) -> None:
        if self._surveyor:
            self._surveyor.close()
        self.surveys.mirror.close()
        self.probe_server.close()
