"""What travels through the relay.

Each worker holds two streams open. Up goes, for each operation, a header and then the worker's bytes, if it gives
any. Down come the result's bytes, if the worker takes them, and then `DONE`.
"""

import struct
from typing import NamedTuple

DONE = b"."
PIECE_BYTES = 64 << 10  # the hub holds one such piece of each worker at a time
EVERYONE = -1
ITEM_BYTES = {
    "uint8": 1,
    "int32": 4,
    "int64": 8,
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}

_LAYOUT = struct.Struct("<12shhQ")
HEADER_BYTES = _LAYOUT.size


class Header(NamedTuple):
    """With one source, its bytes are copied. With all, they are summed."""

    dtype: str
    source: int
    target: int
    size: int

    def gives(self, rank: int) -> bool:
        return self.source in (EVERYONE, rank)

    def takes(self, rank: int) -> bool:
        return self.target in (EVERYONE, rank) and self.source != rank

    def pack(self) -> bytes:
        return _LAYOUT.pack(self.dtype.encode(), *self[1:])

    @staticmethod
    def unpack(data: bytes, workers: int) -> "Header":
        dtype, source, target, size = _LAYOUT.unpack(data)
        header = Header(dtype.rstrip(b"\0").decode(errors="replace"), source, target, size)
        has_known_ranks = EVERYONE <= source < workers and EVERYONE <= target < workers
        if not (has_known_ranks and header.dtype in ITEM_BYTES and size % ITEM_BYTES[header.dtype] == 0):
            raise ValueError(f"not an operation: {header}")
        return header
