"""An ordinary script has no relay, and would wait in silence for a peer that it cannot reach. Its node says why."""

import threading
from collections.abc import Callable

from rdzv.base.console import say
from rdzv.base.timeouts import timeouts
from rdzv.group.systems import mixed_systems
from rdzv.health.causes import causes
from rdzv.health.survey import probe_all
from rdzv.membership.records import Generation
from rdzv.membership.session import Session


def warn_of_obstacles(session: Session, generation: Generation, is_elastic: Callable[[], bool]) -> None:
    """`is_elastic` says whether the script has opened a Replica meanwhile, and so has the relay."""

    def is_current() -> bool:
        return session.view.generation == generation and not is_elastic()

    def probe_peers() -> None:
        me, host = session.member, session.mirror.etcd.endpoint.host
        peers = [each for each in session.view.members.values() if each.id in generation.members and each.id != me.id]
        replies = probe_all(me, peers, host) if is_current() else {}
        failures = {id_: reply.failure for id_, reply in replies.items() if reply.failure}
        mixed = mixed_systems([me, *peers])
        for cause in [mixed] if mixed else causes([me, *peers], [failures, *({} for _ in peers)]):
            if is_current():
                say(f"Warning: {cause.what}. An ordinary DDP script would hang; `rdzv doctor` has the fix.")

    timer = threading.Timer(timeouts.obstacle_warning, probe_peers)
    timer.daemon = True
    timer.start()
