"""The layout of a safetensors file, for reading and writing it a piece at a time, and without torch."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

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


def header_for(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bytes:
    """The header of a file that holds these tensors back to back, in this order."""
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, entry in entries.items():
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + entry.size]}
        end += entry.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
