"""A worker that needs the relay and cannot reach the hub stands aside until it can, so that the rest go on."""

import threading

from rdzv.base.errors import Unreachable
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.client.hub import Hub
from rdzv.membership.session import Session

FAILURES_IN_A_ROW = 3  # as a link that is full of gradients answers late


class HubWatch:
    def __init__(self, session: Session, hub: Hub) -> None:
        self._session = session
        self.hub = hub
        self.is_needed = False
        self._closed = threading.Event()
        start_thread(self._keep_watching, "rdzv-hub-watch")

    def require(self) -> None:
        """From now on, until `is_needed` is cleared."""
        self.is_needed = True
        if trouble := self._trouble():
            self._session.update(aside=trouble)

    def close(self) -> None:
        self._closed.set()

    def _trouble(self) -> str:
        try:
            self.hub.greet()
        except Unreachable as error:
            return f"This node needs the relay, and waits for it. {error}"
        return ""

    def _keep_watching(self) -> None:
        failures = 0
        while not self._closed.wait(timeouts.hub_check_interval):
            trouble = self._trouble() if self.is_needed or self._session.member.aside else ""
            failures = failures + 1 if trouble else 0
            if not trouble or failures == FAILURES_IN_A_ROW:
                self._session.update(aside=trouble)
