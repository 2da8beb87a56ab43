"""The layout of a safetensors file, for reading and writing it a piece at a time, and without torch."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

LONE_TENSOR = "tensor"  # the key in a file that holds one unchanged tensor
BLOCK_BYTES = 4 << 20
_LENGTH_BYTES = 8

Read = Callable[[int, int], bytes]
"""`read(offset, size)` returns those bytes of a file."""

Pieces = Sequence[memoryview]
"""A file's content, as consecutive blocks of memory."""


class Entry(NamedTuple):
    dtype: str
    shape: list[int]
    offset: int  # in the file
    size: int  # in bytes


def read_file(file: BinaryIO, offset: int, size: int) -> bytes:
    if offset + size > file.seek(0, 2) or size < 0:
        raise ValueError("past the file's end")
    file.seek(offset)
    return file.read(size)


def read_path(path: Path, offset: int, size: int) -> bytes:
    """The file is open only meanwhile. A model may have more files than a process may keep open."""
    with path.open("rb") as file:
        return read_file(file, offset, size)


def blocks_at(read: Read, offset: int, size: int) -> Iterator[bytes]:
    for first in range(0, size, BLOCK_BYTES):
        yield read(offset + first, min(BLOCK_BYTES, size - first))


def read_pieces(pieces: Pieces, offset: int, size: int) -> bytes:
    wanted = []
    for piece in pieces:
        wanted.append(piece[max(0, offset) : max(0, offset + size)])
        offset -= len(piece)
    return b"".join(wanted)


def read_header(read: Read) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors, and the metadata."""
    length = int.from_bytes(read(0, _LENGTH_BYTES), "little")
    header = json.loads(read(_LENGTH_BYTES, length))
    metadata, entries = header.pop("__metadata__", {}), {}
    for name, fields in header.items():
        first, end = fields["data_offsets"]
        entries[name] = Entry(fields["dtype"], fields["shape"], _LENGTH_BYTES + length + first, end - first)
    return entries, metadata


def aligned_order(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The widest types first, so that each tensor is aligned."""
    return dict(sorted(entries.items(), key=lambda item: (-(item[1].size // max(1, prod(item[1].shape))), item[0])))


def header_for(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bytes:
    """The header of a file that holds these tensors back to back, in this order."""
    header: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
    end = 0
    for name, entry in entries.items():
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + entry.size]}
        end += entry.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
