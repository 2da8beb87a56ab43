"""torch's `Store` on etcd, so that no rank has to host one, and none can take it down."""

from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from rdzv.membership.generation_store import GenerationStore


class TorchStore(dist.Store):
    """A wait has no timeout: it ends with `GenerationBroken` when a member is lost."""

    def __init__(self, space: GenerationStore) -> None:
        super().__init__()
        self._space = space

    def set(self, key: str, value: str | bytes) -> None:
        self._space.set(f"store/{key}", value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        return self._space.get(f"store/{key}")

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._space.peek(f"store/{key}") is not None for key in keys)
