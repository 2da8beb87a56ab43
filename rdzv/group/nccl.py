"""NCCL for what is on the cards, beside the Gloo group that carries the rest."""

import threading
import time
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from rdzv import torch_private
from rdzv.errors import GenerationBroken
from rdzv.group.base import Group
from rdzv.group.gloo import OPERATION_TIMEOUT
from rdzv.group.waiting import POLL_SECONDS, Check, interruptibly

SPIN_SECONDS = 0.0002
LINGER_SECONDS = 5  # what this worker sent last may not have arrived yet


class NcclGroup(Group):
    def __init__(self, gloo: Group, store: dist.Store, check: Check) -> None:
        super().__init__(gloo.rank, gloo.nodes)
        self._gloo = gloo
        self._store = store
        self._check = check
        self._works: list[Any] = []
        self._nccl: Any = None
        self._refusal: RuntimeError | None = None

    def connect(self, device: torch.device, check: Check) -> None:
        """Raises what `check` raises, or NCCL's own error."""
        self._nccl = torch_private.nccl_group(self._store, self.rank, self.size, OPERATION_TIMEOUT)
        first_sum = interruptibly(lambda: self._nccl.allreduce([torch.ones(1, device=device)]), check)
        _wait_for(first_sum, check, time.monotonic())

    @property
    def plain(self) -> Group:
        return self._gloo

    def start_sum(self, tensor: torch.Tensor) -> None:
        if tensor.is_cpu:
            self._gloo.start_sum(tensor)
        else:
            self._start(self._nccl.allreduce, tensor, dist.AllreduceOptions())

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if tensor.is_cpu:
            self._gloo.start_broadcast(tensor, source)
        else:
            options = dist.BroadcastOptions()
            options.rootRank = source
            self._start(self._nccl.broadcast, tensor, options)

    def wait(self) -> None:
        self._gloo.wait()
        started = time.monotonic()
        try:
            if self._refusal:
                raise self._refusal
            for work in self._works:
                _wait_for(work, self._check, started)
        except GenerationBroken:
            raise
        except RuntimeError as error:
            raise GenerationBroken("NCCL's connection to a peer broke") from error
        self._works.clear()

    def close(self) -> None:
        self._gloo.close()
        self.discard(after_seconds=0 if self._works else LINGER_SECONDS)

    def discard(self, after_seconds: float = 0) -> None:
        """Abort NCCL alone. A kernel that waits for a lost peer spins on the card until then."""

        def abort() -> None:
            with suppress(RuntimeError):
                self._nccl.abort()

        if self._nccl:
            timer = threading.Timer(after_seconds, abort)
            timer.daemon = True
            timer.start()

    def _start(self, operation: Any, tensor: torch.Tensor, options: Any) -> None:
        try:
            self._works.append(operation([tensor], options))
        except RuntimeError as error:
            self._refusal = error  # not raised here, as we may be inside the user's backward pass


def _wait_for(work: Any, check: Check, started: float) -> None:
    checked = time.monotonic()
    while not work.is_completed():
        time.sleep(SPIN_SECONDS)
        if time.monotonic() - checked > POLL_SECONDS:
            checked = time.monotonic()
            check(checked - started)
    work.wait()  # only now, or the card's own stream would be stuck behind a lost peer too
