"""A group whose operations pass through the hub, over connections that the workers open."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import torch

from rdzv.base.errors import GenerationBroken, RdzvError, Unreachable
from rdzv.base.identity import digest
from rdzv.base.threads import start_thread
from rdzv.base.timeouts import timeouts
from rdzv.client.http_client import Stream
from rdzv.client.hub import Hub
from rdzv.formats.relay_frames import DONE, EVERYONE, PIECE_BYTES, Header
from rdzv.group.base import Arrival, Group, Wait
from rdzv.group.staging import Staged
from rdzv.group.waiting import POLL_SECONDS, Check

# Of a sum. A worker that ran far ahead would take the link from the one that the hub is waiting for.
PIECES_AHEAD = 16


@dataclass(frozen=True)
class _Operation:
    header: Header
    staged: Staged
    done: threading.Event = field(default_factory=threading.Event)

    def pieces(self) -> Iterator[memoryview]:
        if self.header.size:
            whole = self.staged.host().detach().view(-1).view(torch.uint8).numpy().data
            yield from (whole[at : at + PIECE_BYTES] for at in range(0, len(whole), PIECE_BYTES))


class RelayGroup(Group):
    """One thread sends and one receives, so both directions of the link are at work.

    A result overwrites its tensor piece by piece. That is safe, as each piece has left before its sum can arrive.
    """

    def __init__(self, hub: Hub, room: str, rank: int, nodes: list[str], check: Check) -> None:
        super().__init__(rank, nodes, None, check)
        self._hub = hub
        self._path = f"relay/{room}/{self.size}/{rank}"
        self._room = room
        self._lanes: dict[tuple[int, int], RelayGroup] = {}  # by source and target
        self._pending: list[_Operation] = []
        self._to_send: SimpleQueue[_Operation | None] = SimpleQueue()
        self._to_receive: SimpleQueue[_Operation | None] = SimpleQueue()
        self._closed = False
        self._window = threading.Semaphore(PIECES_AHEAD)
        self._results: Stream | None = None
        self._failure: RdzvError | GenerationBroken | None = None
        for work in (self._send, self._receive):
            start_thread(partial(self._run, work), "rdzv-relay")

    def start_sum(self, tensor: torch.Tensor) -> None:
        self._start(tensor, str(tensor.dtype).removeprefix("torch."), EVERYONE, EVERYONE)

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> None:
        self._start(tensor, "uint8", source, EVERYONE)

    def start_transfer(self, tensor: torch.Tensor, source: int, target: int) -> None:
        self._start(tensor, "uint8", source, target)

    def start_all_gather(self, data: torch.Tensor) -> Arrival:
        rows = data.new_empty(self.size, len(data))
        rows[self.rank] = data
        broadcasts = [self._queue(row, "uint8", source, EVERYONE) for source, row in enumerate(rows)]

        def arrival() -> torch.Tensor:
            self._wait_for(broadcasts[-1], time.monotonic())  # operations end in their order
            return rows

        return arrival

    def send(self, tensor: torch.Tensor, target: int) -> Wait:
        return self._start_message(tensor, self.rank, target)

    def receive(self, tensor: torch.Tensor, source: int) -> Wait:
        return self._start_message(tensor, source, self.rank)

    def flush(self) -> None:
        for operation in self._pending:
            operation.staged.wait()

    def wait(self) -> None:
        self.flush()
        started = time.monotonic()
        for operation in self._pending:
            self._wait_for(operation, started)
            if operation.header.takes(self.rank):
                operation.staged.start_copying_back()
        self.flush()
        self._pending.clear()

    def close(self) -> None:
        self._closed = True
        for lane in self._lanes.values():
            lane.close()
        self._window.release()
        self._pending.clear()
        self._to_send.put(None)
        self._to_receive.put(None)
        if results := self._results:
            results.cancel()

    def _start_message(self, tensor: torch.Tensor, source: int, target: int) -> Wait:
        """Each direction between two workers is a group of its own, as only within that is there one order."""
        if (source, target) not in self._lanes:
            room, nodes = digest([self._room, source, target]), [self.nodes[source], self.nodes[target]]
            self._lanes[source, target] = RelayGroup(self._hub, room, int(self.rank == target), nodes, self.check)
        lane = self._lanes[source, target]
        lane.start_broadcast(tensor, 0)
        return lane.wait

    def _start(self, tensor: torch.Tensor, dtype: str, source: int, target: int) -> None:
        self._pending.append(self._queue(tensor, dtype, source, target))

    def _queue(self, tensor: torch.Tensor, dtype: str, source: int, target: int) -> _Operation:
        header = Header(dtype, source, target, tensor.nbytes)
        operation = _Operation(header, Staged(tensor, fill=header.gives(self.rank)))
        self._to_send.put(operation)
        self._to_receive.put(operation)
        return operation

    def _wait_for(self, operation: _Operation, started: float) -> None:
        while not operation.done.wait(POLL_SECONDS):
            if self._failure:
                raise self._failure
            self.check(time.monotonic() - started)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except (Unreachable, EOFError):
            self._failure = GenerationBroken("the relay lost a worker, or the coordinator")
        except RdzvError as refusal:
            self._failure = refusal

    def _send(self) -> None:
        def stream() -> Iterator[bytes | memoryview]:
            while operation := self._to_send.get():
                yield operation.header.pack()
                for piece in operation.pieces() if operation.header.gives(self.rank) else ():
                    if operation.header.takes(self.rank):
                        self._window.acquire()
                        if self._closed:
                            return
                    yield piece

        self._hub.stream("PUT", self._path, timeouts.operation, stream()).close()

    def _receive(self) -> None:
        with self._hub.stream("GET", self._path, timeouts.operation) as results:
            self._results = results

            def read(size: int) -> bytes:
                if len(data := results.read(size)) < size:
                    raise EOFError
                return data

            while operation := self._to_receive.get():
                for piece in operation.pieces() if operation.header.takes(self.rank) else ():
                    piece[:] = read(len(piece))
                    if operation.header.gives(self.rank):
                        self._window.release()
                read(len(DONE))
                operation.done.set()
