"""NCCL for sums and broadcasts of GPU tensors. A Gloo group of the same workers carries the rest."""

import atexit
import os
import threading
import time
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from rdzv import torch_private
from rdzv.base.errors import GenerationBroken
from rdzv.base.timeouts import timeouts
from rdzv.group.base import Arrival, Group, Wait, operation_timeout
from rdzv.group.waiting import POLL_SECONDS, Check, interruptibly

SPIN_SECONDS = 0.0002


class NcclGroup(Group):
    """A kernel that waits for a lost peer spins until its group is aborted. Any call to the GPU may block behind it.

    So a monitor thread watches the peers and aborts the group. It also frees the group, since that can block too.
    """

    def __init__(self, gloo: Group, store: dist.Store, check: Check) -> None:
        super().__init__(gloo.rank, gloo.nodes, gloo.address, check)
        self._gloo = gloo
        self._store = store
        self._nccl: Any = None
        self._works: list[Any] = []
        self._busy_since: float | None = None
        self._failure: Exception | None = None
        self._discarded = threading.Event()
        self._linger_seconds = 0.0
        self._is_exiting = threading.Event()
        self._monitor = threading.Thread(target=self._watch_peers, name="rdzv-nccl", daemon=True)

    def connect(self, device: torch.device, check: Check) -> None:
        """Raises what `check` raises, or NCCL's own error."""
        # While NCCL starts, torch holds the lock that an abort needs, by default for 30 minutes. It reads this once.
        os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(timeouts.nccl_connect))
        nccl = self._nccl = torch_private.nccl_group(self._store, self.rank, self.size, operation_timeout())
        self._monitor.start()
        atexit.register(self._end_now)  # NCCL's threads must not outlive the CUDA runtime
        interruptibly(lambda: self._wait_for(nccl.allreduce([torch.ones(1, device=device)])), check)

    @property
    def plain(self) -> Group:
        return self._gloo

    def start_sum(self, tensor: torch.Tensor) -> None:
        if tensor.is_cpu:
            self._gloo.start_sum(tensor)
        else:
            self._start("allreduce", tensor, dist.AllreduceOptions())

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if tensor.is_cpu:
            self._gloo.start_broadcast(tensor, source)
        else:
            options = dist.BroadcastOptions()
            options.rootRank = source
            self._start("broadcast", tensor, options)

    def start_transfer(self, tensor: torch.Tensor, source: int, target: int) -> None:
        self._gloo.start_transfer(tensor, source, target)

    def start_all_gather(self, data: torch.Tensor) -> Arrival:
        return self._gloo.start_all_gather(data)

    def send(self, tensor: torch.Tensor, target: int) -> Wait:
        """Over Gloo, because under NCCL two workers that both send first would wait for each other."""
        return self._gloo.send(tensor, target)

    def receive(self, tensor: torch.Tensor, source: int) -> Wait:
        return self._gloo.receive(tensor, source)

    def flush(self) -> None:
        self._gloo.flush()

    def wait(self) -> None:
        self._gloo.wait()
        try:
            for work in self._works:
                self._wait_for(work)
            self._raise_if_failed()
        except GenerationBroken:
            raise
        except RuntimeError as error:
            raise GenerationBroken("NCCL's connection to a peer broke") from error
        self._works, self._busy_since = [], None

    def close(self) -> None:
        self._gloo.close()
        self._linger_seconds = 0 if self._works else timeouts.nccl_linger
        self.discard()

    def discard(self) -> None:
        """Abort NCCL in the background, and leave the Gloo group usable."""
        self._discarded.set()

    def _start(self, operation: str, tensor: torch.Tensor, options: Any) -> None:
        """A failure is left for `wait` to raise, as we may be inside the user's backward pass."""
        self._busy_since = self._busy_since or time.monotonic()
        nccl = self._nccl
        try:
            self._raise_if_failed()
            self._works.append(getattr(nccl, operation)([tensor], options))
        except RuntimeError as error:
            self._failure = error

    def _wait_for(self, work: Any) -> None:
        while not (self._failure or work.is_completed()):
            time.sleep(SPIN_SECONDS)
        self._raise_if_failed()
        work.wait()  # any sooner, and the GPU's compute stream would wait for a lost peer too

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure

    def _watch_peers(self) -> None:
        try:
            while not self._discarded.wait(POLL_SECONDS):
                if since := self._busy_since:
                    self.check(time.monotonic() - since)
            self._failure = GenerationBroken("its NCCL group was closed")
            self._is_exiting.wait(self._linger_seconds)
        except GenerationBroken as error:
            self._failure = error
        with suppress(RuntimeError):
            self._nccl.abort()
        self._nccl = None
        atexit.unregister(self._end_now)

    def _end_now(self) -> None:
        self._is_exiting.set()
        self.discard()
        self._monitor.join(timeouts.nccl_linger)
