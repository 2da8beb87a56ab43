"""Telling the others of work that lasts, so that they can judge whether it hangs.

It goes through etcd, as peers may be unable to reach each other.
"""

import json
import threading
from contextlib import suppress

from rdzv.base.errors import RdzvError
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.health.pulse import Activity, activity_key
from rdzv.health.watchdog import Watchdog
from rdzv.membership.session import Session

INTERVAL_SECONDS = 0.5


class Activities:
    def __init__(self, session: Session, watchdog: Watchdog) -> None:
        self._session = session
        self._watchdog = watchdog
        self._closed = threading.Event()
        start_thread(self._keep_telling, "rdzv-activity")

    def of(self, member_id: str) -> Activity | None:
        entry = self._session.mirror.entry(activity_key(member_id))
        return Activity(*json.loads(entry.value)) if entry else None

    def close(self) -> None:
        self._closed.set()

    def _keep_telling(self) -> None:
        mirror, key = self._session.mirror, activity_key(self._session.member.id)
        while not self._closed.wait(INTERVAL_SECONDS):
            activity = self._watchdog.activity()
            with suppress(RdzvError):
                if activity.seconds > timeouts.hang:
                    mirror.etcd.put(mirror.prefix + key, json.dumps(activity).encode(), self._session.lease)
                elif mirror.entry(key):
                    mirror.etcd.delete(mirror.prefix + key)
