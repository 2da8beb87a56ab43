"""Whether an ordinary script has crashed only because another node has, so that it need not spend a restart."""

import re
import time

from rdzv.membership import decisions
from rdzv.membership.session import POLL_SECONDS, Session

MAY_BE_A_LOST_PEER = re.compile(r"gloo|nccl|Dist\w*Error|GenerationBroken|connection|peer|SIGABRT", re.IGNORECASE)
SLACK_SECONDS = 2  # etcd looks at its leases twice a second, and a peer's torchrun has to notice its own worker's end


def follows_other_fault(session: Session, cause: str | None, lease_seconds: int) -> bool:
    """`cause` is the worker's error, if that is known. etcd has to bear it out, so each fault costs some node one."""
    generation = session.generation
    if not generation or len(generation.members) == 1 or (cause and not MAY_BE_A_LOST_PEER.search(cause)):
        return False
    deadline = time.monotonic() + lease_seconds + SLACK_SECONDS
    while time.monotonic() < deadline:
        view = session.view
        if decisions.is_replaced(view, generation) or decisions.lapsed(view, generation) or session.troubled_seconds:
            return True
        session.mirror.wait_for_change(POLL_SECONDS)
    return False
