"""The entry point that torch loads in every process that imports its rendezvous package: keep it light."""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from rdzv import torch_private


def load() -> Callable[[Any], Any]:
    """torch registers the result as `etcd-v3`. We take `etcd` too, as torch's own needs the old v2 API."""
    if os.environ.get("RDZV_STOCK", "0") in ("", "0"):
        torch_private.replace_backend("etcd", _create)
        logging.getLogger("torch.distributed.run").addFilter(_drop_node_rank_warning)
    if sys.platform == "win32":
        torch_private.before_any_backend(_fix_windows)
    return _create


def _fix_windows() -> None:
    from rdzv.base.awake import keep_awake

    keep_awake()  # this is torchrun's main thread
    torch_private.fix_windows_signals()
    torch_private.fix_windows_store()
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGTERM,SIGINT"  # Windows has no others
    os.environ.setdefault("USE_LIBUV", "0")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # a store's client tries IPv6 first, and warns that it failed
    os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # a worker would ask for libuv to reach it


def _create(parameters: Any) -> Any:
    from rdzv.torchrun.handler import Handler

    return Handler(parameters)


def _drop_node_rank_warning(record: logging.LogRecord) -> bool:
    """torchrun warns that it will ignore --node_rank, but our handler orders the nodes by it."""
    return not (str(record.msg).startswith("node_rank is only used") and record.args in (("etcd",), ("etcd-v3",)))
