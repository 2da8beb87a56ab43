"""The private names of torch that we use. tests/test_torch_private.py checks them.

torch imports this module while its rendezvous package is half loaded, so torch is imported late here.
"""

import inspect
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist

COMPILER_MODULES = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")  # forward, backward


def copy_on_write(tensor: "torch.Tensor") -> "torch.Tensor":
    """A clone that shares the tensor's memory until either is written to, through any view and also through `.data`.

    Memory that torch does not own alone, such as numpy's, could be written behind its back. That is cloned at once.
    """
    import torch

    is_plain = type(tensor) is torch.Tensor and (tensor.is_cpu or tensor.is_cuda)
    if is_plain and tensor.untyped_storage().resizable() and not (tensor.is_cpu and tensor.is_shared()):
        with suppress(RuntimeError):  # another allocator's memory
            return torch._lazy_clone(tensor)
    return tensor.clone()


def is_unwritten(tensor: "torch.Tensor", clone: "torch.Tensor") -> bool:
    """Whether a tensor and its `copy_on_write` are still the same memory. `data_ptr` would count as a write."""
    import torch

    def place(each: torch.Tensor) -> tuple[Any, ...]:
        address = torch._C._data_address(each)  # type: ignore[attr-defined]
        return address, each.storage_offset(), each.shape, each.stride(), each.dtype

    return torch._C._is_cow_tensor(clone) and place(tensor) == place(clone)  # type: ignore[attr-defined]


def flattened(tensors: "Sequence[torch.Tensor]") -> "torch.Tensor":
    """All their elements in one row. `parameters_to_vector` does the same in Python, at a third of the speed."""
    import torch

    flat: torch.Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def own_buffers(module: "torch.nn.Module") -> "dict[str, torch.Tensor | None]":
    """The live table. Going through `named_buffers` at every step would take far longer."""
    return module._buffers


def replace_backend(name: str, create: Callable[[Any], Any]) -> None:
    """The public `register` refuses a name that is taken."""
    from torch.distributed.elastic.rendezvous.api import rendezvous_handler_registry

    rendezvous_handler_registry._registry[name] = create


def before_any_backend(prepare: Callable[[], None]) -> None:
    """Call `prepare` when torchrun makes a handler, whichever it is."""
    from torch.distributed.elastic.rendezvous.api import rendezvous_handler_registry

    create = rendezvous_handler_registry.create_handler

    def prepare_and_create(params: Any) -> Any:
        prepare()
        return create(params)

    rendezvous_handler_registry.create_handler = prepare_and_create  # type: ignore[method-assign]


def gloo_group(store: "dist.Store", rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """A Gloo group bound to an IP. The public way resolves the host name, which often gives loopback."""
    import torch.distributed as dist

    gloo: Any = dist.ProcessGroupGloo
    return gloo(store, rank, size, _gloo_options(gloo, address, timeout))


def bind_gloo(distributed: ModuleType, choose: Callable[[], str | None]) -> None:
    """Bind each Gloo group that torch makes itself to the IP that `choose` returns, if any.

    The caller passes `torch.distributed`, because torch may be only half loaded.
    """
    if not (gloo := getattr(distributed, "ProcessGroupGloo", None)):
        return
    start = gloo.__init__

    def start_bound(self: Any, store: Any, rank: int, size: int, *given: Any, **named: Any) -> None:
        last = next(iter([*given, *named.values()]), distributed.default_pg_timeout)  # a timeout, or options
        if isinstance(last, timedelta) and (address := choose()):
            start(self, store, rank, size, _gloo_options(gloo, address, last))
        else:
            start(self, store, rank, size, *given, **named)

    gloo.__init__ = start_bound


def _gloo_options(gloo: Any, address: str, timeout: timedelta) -> Any:
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timeout
    return options


def nccl_group(store: "dist.Store", rank: int, size: int, timeout: timedelta) -> Any:
    """A NCCL group that can be aborted, also while it connects, and that never takes the process down."""
    import torch.distributed as dist

    for name in [
        "ASYNC_ERROR_HANDLING",  # torchrun sets it, to crash the process on any error
        "ENABLE_MONITORING",  # this and the next two poll the store, which fails while etcd is down
        "DUMP_ON_TIMEOUT",
        "PROPAGATE_ERROR",
        "WAIT_TIMEOUT_DUMP_MILSEC",  # torch's watchdog would sleep for a minute after an error
    ]:
        os.environ[f"TORCH_NCCL_{name}"] = "0"
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options.config.blocking = 0
    options._timeout = timeout
    return nccl(store, rank, size, options)


def is_compiling(frame: FrameType | None) -> bool:
    """Whether a thread with this stack is inside torch.compile's compiler, and not just running its result."""
    while frame and frame.f_globals.get("__name__") not in COMPILER_MODULES:
        frame = frame.f_back
    return frame is not None


@cache
def fix_windows_store() -> None:
    """torch's Windows wheels are built without libuv, which a TCPStore uses by default."""
    import torch.distributed as dist

    start = dist.TCPStore.__init__
    dist.TCPStore.__init__ = lambda *given, **named: start(*given, **{"use_libuv": False, **named})  # type: ignore


def fix_windows_signals() -> None:
    """Stop workers with SIGTERM: torch's CTRL_C_EVENT also kills the agent. Never forward SIGINT, which raises."""
    from torch.distributed.elastic.multiprocessing import api
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    close = SubprocessHandler.close

    def close_unless_ctrl_c(self: SubprocessHandler, death_sig: signal.Signals | None = None) -> None:
        if death_sig != signal.SIGINT:  # the console has told the worker already, which now needs time to save
            close(self, death_sig)

    api._get_default_signal = lambda: signal.SIGTERM
    SubprocessHandler.close = close_unless_ctrl_c  # type: ignore[method-assign]


def skip_name_lookups() -> None:
    """The agent looks up its own name for each event that it logs, which stalls where DNS does not know it."""
    from torch.distributed.elastic.agent.server import api

    api._get_fq_hostname = socket.gethostname


class Agent:
    """torchrun's agent. A rendezvous handler has no public way to reach it."""

    def __init__(self, agent: Any, node_rank: int) -> None:
        self._agent = agent
        self.spec = agent.get_worker_group().spec
        self.node_rank = node_rank

    @staticmethod
    def calling() -> "Agent | None":
        """The agent that called the handler, if it was one."""
        from torch.distributed.elastic.agent.server import SimpleElasticAgent

        agent = next((found for found in _in_callers("self") if isinstance(found, SimpleElasticAgent)), None)
        node_rank = next((args.node_rank for args in _in_callers("args") if hasattr(args, "node_rank")), 0)
        return Agent(agent, node_rank) if agent else None

    @property
    def restarts_left(self) -> int:
        return int(self._agent._remaining_restarts)

    def forbid_restarts(self) -> None:
        self._agent._remaining_restarts = 0

    def add_restart(self) -> None:
        self._agent._remaining_restarts += 1

    def number_workers(self, first_rank: int, world_size: int) -> None:
        """torch agrees on ranks through the store, and dies if a node is lost meanwhile. We know them already."""
        from torch.distributed.elastic.agent.server import Worker

        ranks = range(first_rank, first_rank + self.spec.local_world_size)
        self._agent._assign_worker_ranks = lambda *_: [
            Worker(local, global_rank=rank, role_rank=rank, world_size=world_size, role_world_size=world_size)
            for local, rank in enumerate(ranks)
        ]

    def subscribe(
        self, started: Callable[[int], None], failed: Callable[[list[Any]], None], succeeded: Callable[[], None]
    ) -> None:
        """`started` gets each pid, and `failed` any `ProcessFailure`s. `succeeded` replaces the exit barrier."""
        start_workers, monitor_workers = self._agent._start_workers, self._agent._monitor_workers

        def start(group: Any) -> Any:
            pids = start_workers(group)
            for pid in pids.values():
                started(pid)
            return pids

        def monitor(group: Any) -> Any:
            result = monitor_workers(group)
            if result.failures:
                failed(list(result.failures.values()))
            return result

        self._agent._start_workers, self._agent._monitor_workers = start, monitor
        self._agent._exit_barrier = succeeded


def _in_callers(name: str) -> Iterator[Any]:
    """The local variable of this name in each calling frame that has one, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if name in frame.f_code.co_varnames:
            yield frame.f_locals.get(name)
