"""Letting newcomers in: their group forms on a thread, while the present one trains on."""

import threading
from collections.abc import Callable

from rdzv.base.console import say
from rdzv.base.errors import GenerationBroken
from rdzv.base.threads import in_background
from rdzv.membership import decisions
from rdzv.membership.records import Generation
from rdzv.membership.session import Session
from rdzv.worker.cluster.connector import Connected

Connect = Callable[[Generation, threading.Event], Connected]


class ScaleUp:
    """One attempt. A failure goes to etcd, where every worker reads that it must regroup."""

    def __init__(self, session: Session, present: Generation, connect: Connect) -> None:
        self._session = session
        self._present = present
        self._connect = connect
        self.called_off = threading.Event()
        self._attempt = in_background(self._run, "rdzv-scale-up")

    @property
    def connected(self) -> Connected | None:
        return self._attempt.result() if self._attempt.done() else None

    @property
    def came_to_nothing(self) -> bool:
        return self._attempt.done() and self.connected is None

    def cancel(self) -> None:
        """Returns once the thread has let go of the session."""
        self.called_off.set()
        if connected := self._attempt.result():
            connected.group.close()

    def _run(self) -> Connected | None:
        if not (generation := self._session.scale_up(self._present, self.called_off.is_set)):
            return None
        try:
            return self._connect(generation, self.called_off)
        except (GenerationBroken, OSError) as error:
            if not (self.called_off.is_set() or decisions.is_replaced(self._session.view, generation)):
                say(f"Could not let a newcomer in: {error}.")
            self._session.cancel_scale_up(self._present, self.called_off.is_set)
            return None
