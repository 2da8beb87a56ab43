"""Timing a spare's links to other nodes, in the way that a group of them would be connected."""

from collections.abc import Sequence

from rdzv.base.timeouts import timeouts
from rdzv.client.hub import Hub
from rdzv.group.systems import mixed_systems
from rdzv.health.causes import probe_endpoint
from rdzv.health.probe_server import Reply, probe
from rdzv.health.survey import time_hub
from rdzv.membership.records import NO_LINK, Link, Member
from rdzv.membership.session import Session


def time_links(session: Session, hub: Hub, peers: Sequence[Member], seconds: float) -> dict[str, Link]:
    """By node. Each peer's torchrun answers, as a worker that trains may hold the GIL."""
    me, links = session.member, {}
    for peer in peers:
        endpoint = probe_endpoint(peer, me, session.mirror.etcd.endpoint.host)._replace(port=peer.node_port)
        direct = Reply("refused")
        if not mixed_systems([me, peer]):
            direct = probe(peer.node, endpoint, timeouts.survey_probe, seconds, both_ways=True)
        reply = time_hub(hub, seconds) if direct.failure else direct
        rate = max(reply.bytes_per_second, NO_LINK)
        links[peer.node] = Link(bytes_per_second=rate, round_trip=reply.seconds, is_relayed=bool(direct.failure))
    return links
