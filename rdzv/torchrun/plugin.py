"""The entry point that torch loads in every process that imports its rendezvous package: keep it light."""

import logging
import os
from collections.abc import Callable
from typing import Any

from rdzv.torch_private import replace_backend


def load() -> Callable[[Any], Any]:
    """torch registers the result as `etcd-v3`. We take `etcd` too, as torch's own needs the old v2 API."""
    if os.environ.get("RDZV_STOCK", "0") in ("", "0"):
        replace_backend("etcd", _create)
        logging.getLogger("torch.distributed.run").addFilter(_is_true_of_us)
    return _create


def _create(parameters: Any) -> Any:
    from rdzv.torchrun.handler import Handler

    return Handler(parameters)


def _is_true_of_us(record: logging.LogRecord) -> bool:
    """torchrun warns that it will ignore --node_rank, but our handler orders the nodes by it."""
    return not (str(record.msg).startswith("node_rank is only used") and record.args in (("etcd",), ("etcd-v3",)))
