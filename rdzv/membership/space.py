"""A generation's own keys, through which its members find each other."""

from collections.abc import Callable
from contextlib import suppress

from rdzv.errors import GenerationBroken, Unreachable
from rdzv.membership.records import Generation
from rdzv.membership.session import POLL_SECONDS, Session


class Space:
    """Every wait here calls `check`, which raises `GenerationBroken` when waiting has lost its point."""

    def __init__(self, session: Session, generation: Generation, check: Callable[[], None]) -> None:
        self._session = session
        self._board = session.board
        self._generation = generation
        self._folder = f"{session.role}/space/{generation.id}/"
        self._check = check
        if generation.parent and generation.members[0] == session.member.id:
            with suppress(Unreachable):
                self._board.etcd.delete(f"{self._board.prefix}{session.role}/space/{generation.parent}/")

    def set(self, key: str, value: bytes) -> None:
        try:
            self._board.etcd.put(self._board.prefix + self._folder + key, value, self._session.lease)
        except Unreachable as error:
            raise GenerationBroken("etcd did not answer") from error

    def peek(self, key: str) -> bytes | None:
        entry = self._board.entry(self._folder + key)
        return entry.value if entry else None

    def get(self, key: str) -> bytes:
        while (value := self.peek(key)) is None:
            self._check()
            self._board.wait_for_change(POLL_SECONDS)
        return value

    def exchange(self, value: bytes) -> list[bytes]:
        """Every member's value, in rank order. It also proves that all of them have turned up."""
        self.set(f"from/{self._session.member.id}", value)
        return [self.get(f"from/{id_}") for id_ in self._generation.members]
