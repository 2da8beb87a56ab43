"""A generation's own keys, through which its members find each other.

They lie outside the keys that every member watches, or each write would cost etcd a message for each member.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rdzv.base.errors import GenerationBroken, RdzvError, Unreachable
from rdzv.membership.records import Generation
from rdzv.membership.session import POLL_SECONDS, Session

FIRST_POLL_SECONDS = 0.001
TIDY_AFTER_SECONDS = 0.2  # so that it adds nothing to the pause


class GenerationStore:
    """Every wait here calls `check`, which raises `GenerationBroken` when waiting has lost its point."""

    def __init__(self, session: Session, generation: Generation, check: Callable[[], None]) -> None:
        self._session = session
        self._mirror = session.mirror
        self._generation = generation
        self._prefix = f"/space{self._mirror.prefix}{session.role}/{generation.id}/"
        self.check = check
        self._seen: dict[str, bytes] = {}

    def set(self, key: str, value: bytes) -> None:
        """The key goes when this member does."""
        with _needing_etcd():
            self._mirror.etcd.put(self._prefix + key, value, self._session.lease)

    def peek(self, key: str) -> bytes | None:
        if key not in self._seen:
            with _needing_etcd():
                entries = self._mirror.etcd.read(self._prefix)[0]
            self._seen |= {name.removeprefix(self._prefix): entry.value for name, entry in entries.items()}
        return self._seen.get(key)

    def get(self, key: str) -> bytes:
        delay = FIRST_POLL_SECONDS
        while (value := self.peek(key)) is None:
            self.check()
            time.sleep(delay)
            delay = min(2 * delay, POLL_SECONDS)
        return value

    def exchange(self, value: str) -> list[str]:
        """Every member's value, in rank order, which proves that all have turned up. The first collects them."""
        generation, me = self._generation, self._session.member.id
        roll_call = f"{self._session.role}/roll-call/{generation.id}"
        if me == generation.members[0]:
            values = [value] + [self.get(f"from/{id_}").decode() for id_ in generation.members[1:]]
            with _needing_etcd():
                self._mirror.etcd.put(self._mirror.prefix + roll_call, json.dumps(values).encode(), self._session.lease)
            if generation.parent:
                threading.Timer(TIDY_AFTER_SECONDS, self._tidy, [generation.parent]).start()
            return values
        self.set(f"from/{me}", value.encode())
        while not (entry := self._mirror.entry(roll_call)):
            self.check()
            self._mirror.wait_for_change(POLL_SECONDS)
        return list(json.loads(entry.value))

    def _tidy(self, generation_id: str) -> None:
        with suppress(RdzvError):
            self._mirror.etcd.delete(f"{self._mirror.prefix}{self._session.role}/roll-call/{generation_id}")
            self._mirror.etcd.delete(self._prefix.replace(self._generation.id, generation_id))


@contextmanager
def _needing_etcd() -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise GenerationBroken("etcd did not answer") from error
