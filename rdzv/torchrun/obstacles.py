"""An ordinary script has no relay, and would wait in silence for a peer that it cannot reach. Its node says why."""

import threading
from collections.abc import Callable

from rdzv.console import say
from rdzv.membership.records import Generation
from rdzv.membership.session import Session
from rdzv.network.causes import causes, mixed_systems
from rdzv.network.survey import knock_at_all

AFTER_SECONDS = 15  # by when a script that opens a Replica has mostly done so


def warn_of_obstacles(session: Session, generation: Generation, is_moot: Callable[[], bool]) -> None:
    def is_current() -> bool:
        return session.view.generation == generation and not is_moot()

    def look() -> None:
        me, host = session.member, session.board.etcd.endpoint.host
        peers = [each for each in session.view.members.values() if each.id in generation.members and each.id != me.id]
        replies = knock_at_all(me, peers, host) if is_current() else {}
        failures = {id_: reply.failure for id_, reply in replies.items() if reply.failure}
        mixed = mixed_systems([me, *peers])
        for cause in [mixed] if mixed else causes([me, *peers], [failures, *({} for _ in peers)]):
            if is_current():
                say(f"Warning: {cause.what}. An ordinary DDP script would hang; `rdzv doctor` has the fix.")

    timer = threading.Timer(AFTER_SECONDS, look)
    timer.daemon = True
    timer.start()
