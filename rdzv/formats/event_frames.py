"""The frame around each event in a TensorBoard file: its length and two checksums.

TensorBoard's own writer computes a checksum byte by byte in Python, which takes as long as a small model's step.
"""

import struct
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import CRC_TABLE, masked_crc32c

HEAD_BYTES, TAIL_BYTES = 12, 4
FEWEST_AT_ONCE = 32  # for fewer events, NumPy's calls cost more than they save


def framed(events: Sequence[bytes]) -> list[bytes]:
    by_length = defaultdict(list)
    for event in events:
        by_length[len(event)].append(event)
    checksums = {length: iter(_checksums(alike)) for length, alike in by_length.items()}
    return [_head(len(event)) + event + next(checksums[len(event)]).to_bytes(TAIL_BYTES, "little") for event in events]


@lru_cache(maxsize=256)
def _head(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + struct.pack("<I", masked_crc32c(packed))


def _checksums(events: list[bytes]) -> list[int]:
    """`masked_crc32c` of events of one length, all at once."""
    if len(events) < FEWEST_AT_ONCE:
        return list(map(masked_crc32c, events))
    table, crc = np.array(CRC_TABLE, np.uint32), np.full(len(events), 0xFFFFFFFF, np.uint32)
    for column in np.frombuffer(b"".join(events), np.uint8).reshape(len(events), -1).T:
        crc = table[(crc ^ column) & 0xFF] ^ (crc >> 8)
    crc = ~crc
    masked: list[int] = (((crc >> 15) | (crc << 17)) + np.uint32(0xA282EAD8)).tolist()
    return masked
