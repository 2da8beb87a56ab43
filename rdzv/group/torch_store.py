"""torch's `Store` on etcd, so that no worker has to host the store, and no lost worker takes it down."""

from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from rdzv.membership.generation_store import GenerationStore


class TorchStore(dist.Store):
    """A wait has no timeout: it ends with `GenerationBroken` when a member is lost."""

    def __init__(self, store: GenerationStore) -> None:
        super().__init__()
        self._store = store

    def set(self, key: str, value: str | bytes) -> None:
        self._store.set(f"store/{key}", value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._store.get(f"store/{key}")

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._store.peek(f"store/{key}") is not None for key in keys)
