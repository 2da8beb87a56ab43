"""`Group`: the operations that Gloo, NCCL and the relay all provide, and the JSON exchanges built on them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from rdzv.base.addresses import LOOPBACK
from rdzv.base.timeouts import timeouts
from rdzv.group.waiting import Check

_LENGTH_BYTES = 4
_HEAD_BYTES = 16 << 10
_BACKGROUND_SLOT_BYTES = 2 << 10  # roomy, as a value that does not fit costs a wait

Wait = Callable[[], None]
Arrival = Callable[[], torch.Tensor]
"""Waits for an all-gather, and gives a row of bytes for each worker. It raises as `Group.wait` does."""


class Gathering(NamedTuple):
    """Call one of the two, once."""

    wait: Callable[[], object]  # until every worker has sent its value
    values: Callable[[], list[Any]]  # it may start an operation, so all workers must call it at the same point


def operation_timeout() -> timedelta:
    return timedelta(seconds=timeouts.operation)


class Group(ABC):
    """Operations take contiguous tensors on any device, and are complete once `wait` returns.

    All workers start the same operations in the same order.

    `wait` raises `GenerationBroken` when a peer is lost. Never use the group or the tensors given to it after that:
    the transport may still be writing to them.
    """

    def __init__(self, rank: int, nodes: list[str], address: str | None, check: Check) -> None:
        self.address = address  # at which the peers reach this worker; None on the relay
        self.is_direct = address is not None
        self.check = check
        self.rank = rank
        self.nodes = nodes
        self.size = len(nodes)
        self.node_count = len(set(nodes))
        self.is_first_on_node = nodes.index(nodes[rank]) == rank
        self._slot_bytes = 256

    @abstractmethod
    def start_sum(self, tensor: torch.Tensor) -> None: ...

    @abstractmethod
    def start_broadcast(self, tensor: torch.Tensor, source: int) -> None: ...

    @abstractmethod
    def start_transfer(self, tensor: torch.Tensor, source: int, target: int) -> None:
        """Copy the source's tensor to the target. All workers must start this, as they would a broadcast."""

    @abstractmethod
    def start_all_gather(self, data: torch.Tensor) -> Arrival:
        """Send a vector of bytes on the host to all workers, in the background: `wait` does not wait for it.

        All vectors have one length. `data` is free again at once.
        """

    def send(self, tensor: torch.Tensor, target: int) -> Wait:
        """Only the two workers take part in a message. It is complete after the returned wait, not after `wait`."""
        raise NotImplementedError

    def receive(self, tensor: torch.Tensor, source: int) -> Wait:
        """Tensors arrive in the order in which the source sent them."""
        raise NotImplementedError

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Never blocks."""

    def flush(self) -> None:
        """Wait until all started operations are being sent. This waits for the worker's device, never for a peer."""
        return

    @property
    def plain(self) -> "Group":
        """This group without NCCL, for an operation in which some workers pass a host tensor and others a GPU's."""
        return self

    def gather(self, value: Any) -> list[Any]:
        """Every worker's JSON value, in one round trip: each fills its own row of a table that is summed."""
        if self.size == 1:
            return [value]
        row = _framed(value)
        while True:
            table = torch.zeros(self.size, self._slot_bytes, dtype=torch.uint8, device="cpu")
            table[self.rank, : len(row)] = row[: self._slot_bytes]
            self.start_sum(table)
            self.wait()
            if values := self._values_in(table):
                return values

    def start_gather(self, value: Any) -> "Gathering":
        """As `gather`, in the background."""
        row = torch.zeros(max(self._slot_bytes, _BACKGROUND_SLOT_BYTES), dtype=torch.uint8, device="cpu")
        framed = _framed(value)[: len(row)]
        row[: len(framed)] = framed
        arrival = self.start_all_gather(row)
        return Gathering(arrival, lambda: self._values_in(arrival()) or self.gather(value))

    def broadcast_value(self, value: Any, source: int) -> Any:
        """The source's JSON value. A short one takes a single trip."""
        framed = _framed(value)
        head = torch.zeros(_HEAD_BYTES, dtype=torch.uint8, device="cpu")
        head[: len(framed)] = framed[:_HEAD_BYTES]
        self.start_broadcast(head, source)
        self.wait()
        text = head.numpy().tobytes()
        end = _LENGTH_BYTES + int.from_bytes(text[:_LENGTH_BYTES])
        if end > _HEAD_BYTES:
            rest = framed[_HEAD_BYTES:] if self.rank == source else head.new_empty(end - _HEAD_BYTES)
            self.start_broadcast(rest, source)
            self.wait()
            text += rest.numpy().tobytes()
        return json.loads(text[_LENGTH_BYTES:end])

    def _values_in(self, table: torch.Tensor) -> list[Any] | None:
        """None if a value did not fit. All workers see that, and try again with more room."""
        rows = [line.tobytes() for line in table.numpy()]
        ends = [_LENGTH_BYTES + int.from_bytes(line[:_LENGTH_BYTES]) for line in rows]
        if max(ends) <= len(rows[0]):
            return [json.loads(line[_LENGTH_BYTES:end]) for line, end in zip(rows, ends, strict=True)]
        self._slot_bytes = max(self._slot_bytes, 2 * max(ends))
        return None


def _framed(value: Any) -> torch.Tensor:
    text = json.dumps(value, separators=(",", ":")).encode()
    return torch.frombuffer(bytearray(len(text).to_bytes(_LENGTH_BYTES) + text), dtype=torch.uint8)


class Alone(Group):
    """A group of one worker."""

    def __init__(self) -> None:
        super().__init__(0, ["this"], LOOPBACK, lambda _: None)

    def start_sum(self, tensor: torch.Tensor) -> None:
        """One term is its own sum."""

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """There is nobody to tell."""

    def start_transfer(self, tensor: torch.Tensor, source: int, target: int) -> None:
        """There is nobody to tell."""

    def start_all_gather(self, data: torch.Tensor) -> Arrival:
        rows = data.repeat(1, 1)
        return lambda: rows

    def wait(self) -> None:
        """Nothing is ever pending."""

    def close(self) -> None:
        """Nothing is held."""
