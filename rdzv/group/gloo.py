"""A Gloo group that can be abandoned. Gloo cannot abort an operation, so we only stop waiting for it."""

import atexit
import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist

from rdzv.base.addresses import LOOPBACK
from rdzv.base.errors import GenerationBroken, RdzvError
from rdzv.base.threads import in_background
from rdzv.base.timeouts import timeouts
from rdzv.group.base import Arrival, Group, Wait, operation_timeout
from rdzv.group.staging import Staged
from rdzv.group.waiting import POLL_SECONDS, Check, interruptibly
from rdzv.installation import NO_GLOO
from rdzv.torch_private import gloo_group

FREE_AFTER_SECONDS = 0.2
SMALL_SUM_BYTES = 64 << 10
_MESSAGE_TAG, _UNUSED_TAG = 0, 1

# Gloo's destructor blocks until pending operations time out, so a group stays here until it has none.
_groups: list["GlooGroup"] = []
_groups_lock = threading.Lock()  # several workers may be threads of one process


@atexit.register
def _never_free_busy_groups() -> None:
    """Leak the groups at the exit, which would otherwise wait for their destructors."""
    for group in tuple(_groups):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def _keep_until_spent(new: "GlooGroup") -> None:
    """Also frees the earlier groups that are closed and have nothing pending."""
    with _groups_lock:
        spent = [group for group in _groups if group._is_spent()]
        _groups[:] = [new, *(group for group in _groups if group not in spent)]
    for group in spent:
        # Even an idle group takes a while to free, which need not add to the pause.
        threading.Timer(FREE_AFTER_SECONDS, delattr, [group, "_gloo"]).start()


class CannotConnect(GenerationBroken):
    """Gloo itself failed to connect. A lost peer that `check` finds is a plain `GenerationBroken`."""


def require_gloo() -> None:
    try:
        dist.ProcessGroupGloo.create_device(hostname=LOOPBACK)
    except (AttributeError, RuntimeError) as error:
        raise RdzvError(NO_GLOO) from error


def connect(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta, check: Check) -> Any:
    """All workers must be ready for this. `timeout` is for the group's operations.

    We time the connection ourselves, because on Windows and macOS Gloo waits for ever for one that has failed.
    """

    def check_clock(seconds: float) -> None:
        check(seconds)
        if seconds > timeouts.gloo_connect:
            raise TimeoutError(f"no connection after {timeouts.gloo_connect:g} s")

    try:
        return interruptibly(partial(gloo_group, store, rank, size, address, timeout), check_clock)
    except GenerationBroken:
        raise
    except (RuntimeError, TimeoutError) as error:
        raise CannotConnect(f"Gloo could not connect the workers: {error}") from error


def connect_once_all_are_here(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """For a plain script. Its workers may reach a new group at different times, and cannot fall back to the relay."""
    store.set(f"rdzv/ready/{rank}", "yes")
    store.wait([f"rdzv/ready/{each}" for each in range(size)], timeout)
    try:
        return connect(store, rank, size, address, timeout, lambda _: None)
    except CannotConnect as error:
        error.add_note("Let Python through each PC's firewall, on every port. `rdzv doctor` shows who reaches whom.")
        raise


@dataclass(frozen=True)
class _Operation:
    launch: Callable[[torch.Tensor], Any]
    staged: Staged
    changes_tensor: bool = True
    terms: torch.Tensor | None = None  # of a small sum: every worker's tensor, which `wait` adds up


class GlooGroup(Group):
    def __init__(self, store: dist.Store, rank: int, nodes: list[str], address: str, check: Check) -> None:
        super().__init__(rank, nodes, address, check)
        self._store = store  # torch keeps only the C++ half of a Python store alive
        self._queued: deque[_Operation] = deque()  # until their tensors have reached the host
        self._launched: list[_Operation] = []
        self._works: list[Any] = []
        self._all_gathers: set[Any] = set()  # the works that nobody has waited for yet
        self._messages: dict[Any, int] = {}  # the peer of each send or receive that has not ended
        self._closed = False
        self._gloo = connect(store, rank, self.size, address, timedelta(seconds=timeouts.gloo_connect), check)
        _keep_until_spent(self)

    def start_sum(self, tensor: torch.Tensor) -> None:
        if 0 < tensor.nbytes * self.size <= SMALL_SUM_BYTES:
            self._start_small_sum(tensor)
            return
        options = dist.AllreduceOptions()
        options.timeout = operation_timeout()
        self._start(_Operation(lambda host: self._gloo.allreduce([host], options), Staged(tensor)))

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = source, operation_timeout()

        def launch(host: torch.Tensor) -> Any:
            return self._gloo.broadcast([host], options)

        self._start(_Operation(launch, Staged(tensor, fill=self.rank == source), changes_tensor=self.rank != source))

    def start_transfer(self, tensor: torch.Tensor, source: int, target: int) -> None:
        """An all-to-all in which only one share is not empty, because the wait for a `recv` cannot be interrupted."""
        options = dist.AllToAllOptions()
        options.timeout = operation_timeout()
        sends, receives = [0] * self.size, [0] * self.size  # the number of elements, by peer
        if self.rank == source:
            sends[target] = tensor.numel()
        if self.rank == target:
            receives[source] = tensor.numel()

        def launch(host: torch.Tensor) -> Any:
            flat = host.view(-1)
            return self._gloo.alltoall_base(flat[: sum(receives)], flat[: sum(sends)], receives, sends, options)

        self._start(_Operation(launch, Staged(tensor, fill=self.rank == source), changes_tensor=self.rank == target))

    def start_all_gather(self, data: torch.Tensor) -> Arrival:
        """An all-to-all, which takes one trip. Gloo's own all-gather goes round a ring."""
        self.flush()
        options = dist.AllToAllOptions()
        options.timeout = operation_timeout()
        rows = data.new_empty(self.size, len(data))
        work = self._gloo.alltoall_base(rows, data.repeat(self.size, 1), [], [], options)
        self._all_gathers.add(work)

        def arrival() -> torch.Tensor:
            self._wait_for(work, time.monotonic())
            self._all_gathers.remove(work)
            return rows

        return arrival

    def send(self, tensor: torch.Tensor, target: int) -> Wait:
        return self._start_message(self._gloo.send, Staged(tensor), target)

    def receive(self, tensor: torch.Tensor, source: int) -> Wait:
        staged = Staged(tensor, fill=False)
        wait_for_arrival = self._start_message(self._gloo.recv, staged, source)

        def wait() -> None:
            wait_for_arrival()
            staged.start_copying_back()
            staged.wait()

        return wait

    def flush(self) -> None:
        while self._queued:
            self._launch_next()

    def wait(self) -> None:
        self.flush()
        started = time.monotonic()
        for operation, work in zip(self._launched, self._works, strict=True):
            self._wait_for(work, started)
            if operation.terms is not None:
                operation.staged.host().view(-1).copy_(reduce(torch.add, operation.terms))
            if operation.changes_tensor:
                operation.staged.start_copying_back()
        for operation in self._launched:
            operation.staged.wait()
        self._launched.clear()
        self._works.clear()

    def close(self) -> None:
        self._closed = True
        self._queued.clear()
        self._launched.clear()  # frees the device's memory; Gloo holds on to the host's
        for peer in set(self._messages.values()):
            in_background(partial(self._hang_up, peer), "rdzv-hang-up")

    def _start_message(self, start: Callable[..., Any], staged: Staged, peer: int) -> Wait:
        with _breaking_the_generation():
            work = start([staged.host()], peer, _MESSAGE_TAG)
        self._messages[work] = peer

        def wait() -> None:
            # Gloo never shows a message as completed, so a thread has to wait for it.
            with _breaking_the_generation():
                interruptibly(partial(work.wait, operation_timeout()), self.check)
            del self._messages[work]

        return wait

    def _hang_up(self, peer: int) -> None:
        """Wake the threads that still wait for a message: one that woke as Python exits would abort the process.

        Gloo closes its connections when a receive times out, so this starts one that must.
        """
        self._gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _start_small_sum(self, tensor: torch.Tensor) -> None:
        """Send the whole tensor to every peer, which takes one trip. Gloo's ring would take two for each peer.

        All workers add the terms in the same order, so they get the same bits.
        """
        options = dist.AllToAllOptions()
        options.timeout = operation_timeout()
        terms = torch.empty(self.size, tensor.numel(), dtype=tensor.dtype, device="cpu")

        def launch(host: torch.Tensor) -> Any:
            return self._gloo.alltoall_base(terms, host.view(1, -1).repeat(self.size, 1), [], [], options)

        self._start(_Operation(launch, Staged(tensor), terms=terms))

    def _start(self, operation: _Operation) -> None:
        self._queued.append(operation)
        while self._queued and self._queued[0].staged.is_ready:
            self._launch_next()

    def _launch_next(self) -> None:
        operation = self._queued.popleft()
        self._works.append(operation.launch(operation.staged.host()))
        self._launched.append(operation)

    def _wait_for(self, work: Any, started: float) -> None:
        while not work.is_completed():
            with suppress(RuntimeError):  # a timeout and a failure look alike here
                work.wait(timedelta(seconds=POLL_SECONDS))
            if not work.is_completed():
                self.check(time.monotonic() - started)
        with _breaking_the_generation():
            work.wait()

    def _is_spent(self) -> bool:
        if not self._closed or self._messages:
            return False
        return all(work.is_completed() for work in (*self._works, *self._all_gathers))


@contextmanager
def _breaking_the_generation() -> Iterator[None]:
    try:
        yield
    except GenerationBroken:
        raise
    except RuntimeError as error:
        raise GenerationBroken("the connection to a peer broke") from error
