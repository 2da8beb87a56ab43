"""A Gloo group that can be abandoned. Gloo cannot abort an operation, so we stop waiting and leave it be."""

import atexit
import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rdzv.errors import GenerationBroken
from rdzv.group.base import Group
from rdzv.torch_private import gloo_group

CONNECT_TIMEOUT = timedelta(seconds=20)
# Lost peers are found by other means; this only bounds how long an abandoned operation holds its memory.
OPERATION_TIMEOUT = timedelta(minutes=30)
FREE_AFTER_SECONDS = 0.2
POLL = timedelta(milliseconds=25)

# Gloo's destructor blocks until pending operations time out, so a group stays here until it has none.
_groups: list["GlooGroup"] = []


@atexit.register
def _never_free_busy_groups() -> None:
    for group in _groups:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


class GlooGroup(Group):
    def __init__(
        self, store: dist.Store, rank: int, nodes: list[str], address: str, check: Callable[[float], None]
    ) -> None:
        """`check` hears how many seconds a wait has lasted, and raises `GenerationBroken` to end it."""
        super().__init__(rank, nodes)
        self._store = store  # torch keeps only the C++ half of a Python store alive
        self._check = check
        self._pending: list[Any] = []
        self._closed = False
        self._gloo = self._connect(address)
        spent = [group for group in _groups if group._is_spent()]
        _groups[:] = [self, *(group for group in _groups if group not in spent)]
        for group in spent:
            # Even an idle group takes a while to free, which need not add to the pause.
            threading.Timer(FREE_AFTER_SECONDS, delattr, [group, "_gloo"]).start()

    def start_sum(self, tensor: torch.Tensor) -> None:
        self._start(self._gloo.allreduce, tensor, dist.AllreduceOptions())

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = source
        self._start(self._gloo.broadcast, tensor, options)

    def wait(self) -> None:
        started = time.monotonic()
        for work in self._pending:
            while not work.is_completed():
                with suppress(RuntimeError):  # a timeout and a failure look alike here
                    work.wait(POLL)
                if not work.is_completed():
                    self._check(time.monotonic() - started)
            try:
                work.wait()
            except RuntimeError as error:
                raise GenerationBroken("the connection to a peer broke") from error
        self._pending.clear()

    def close(self) -> None:
        self._closed = True

    def _start(self, operation: Callable[..., Any], tensor: torch.Tensor, options: Any) -> None:
        # With CUDA tensors Gloo crashes on Windows, and has given wrong sums elsewhere.
        assert tensor.device.type == "cpu"
        options.timeout = OPERATION_TIMEOUT
        self._pending.append(operation([tensor], options))

    def _is_spent(self) -> bool:
        return self._closed and all(work.is_completed() for work in self._pending)

    def _connect(self, address: str) -> Any:
        """On a thread of its own, because Gloo's constructor cannot be interrupted either."""
        result: Future[Any] = Future()

        def build() -> None:
            try:
                result.set_result(gloo_group(self._store, self.rank, self.size, address, CONNECT_TIMEOUT))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=build, name="rdzv-connect", daemon=True).start()
        started = time.monotonic()
        while not wait([result], POLL.total_seconds()).done:
            self._check(time.monotonic() - started)
        if isinstance(error := result.exception(), GenerationBroken):
            raise error
        if error:
            raise GenerationBroken(f"Gloo could not connect the workers: {error}") from error
        return result.result()
