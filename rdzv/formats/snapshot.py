"""Training state as plain tensors plus JSON, for checkpoints and heals alike."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from safetensors.torch import load, save

from rdzv.base.identity import digest
from rdzv.formats.manifest import MODEL, MODEL_FILE, STATE_FILE
from rdzv.formats.tensor_bytes import blocks_of, bytes_of, checksums
from rdzv.formats.tensor_file import LONE_TENSOR, Entry, Pieces, aligned_order, header_for, read_header, read_pieces


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass(frozen=True)
class Snapshot:
    tensors: Mapping[str, torch.Tensor]  # by path, such as `model/head.weight`
    tree: Any  # JSON, with the paths in place of the tensors
    weights_metadata: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def checksums(self) -> dict[str, str]:
        """By path. They are worked out once, so capture the state anew after it has changed."""
        return checksums(self.tensors)

    def fingerprint(self, without: str = "") -> str:
        """`without` names a part of the state."""
        tree = {name: part for name, part in self.tree.items() if name != without}
        return digest([tree, sorted(each for each in self.checksums.items() if not each[0].startswith(f"{without}/"))])

    def matching(self, wanted: Mapping[str, str | None]) -> dict[str, torch.Tensor]:
        """The tensors that have these checksums."""
        return {path: each for path, each in self.tensors.items() if wanted.get(path) == self.checksums[path]}

    def copied_to_host(self, leave_out: Collection[str] = ()) -> "Snapshot":
        copies = {
            path: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for path, tensor in self.tensors.items()
            if path not in leave_out
        }
        return replace(self, tensors=copies)

    def write(self, folder: Path) -> None:
        for name, pieces in self.as_files().items():
            with (folder / name).open("wb") as file:
                file.writelines(pieces)

    def as_files(self) -> dict[str, Pieces]:
        """For a snapshot on the host. The files share the tensors' memory, where safetensors' `save` would copy it."""
        prefix = f"{MODEL}/"
        weights = {path.removeprefix(prefix): t for path, t in self.tensors.items() if path.startswith(prefix)}
        rest = {path: tensor for path, tensor in self.tensors.items() if not path.startswith(prefix)}
        return {
            MODEL_FILE: _as_file(weights, {**self.weights_metadata, "format": "pt"}),
            STATE_FILE: _as_file(rest, {"tree": json.dumps(self.tree)}),
        }

    @staticmethod
    def read(files: Mapping[str, Path | bytes], lone: Mapping[str, Path | bytes]) -> "Snapshot":
        """From files on disk or in memory. `lone` has, by path, the tensors that are in a file of their own."""
        weights, (rest, metadata) = _open(files[MODEL_FILE])[0], _open(files[STATE_FILE])
        tensors = {f"{MODEL}/{key}": tensor for key, tensor in weights.items()} | rest
        tensors |= {path: _open(file)[0][LONE_TENSOR] for path, file in lone.items()}
        return Snapshot(tensors, json.loads(metadata["tree"]))


def lone_file(tensor: torch.Tensor) -> Iterator[memoryview]:
    """The content of a file with just this tensor, which is copied to the host a block at a time."""
    yield memoryview(header_for({LONE_TENSOR: _entry(tensor)}, {}))
    for block in blocks_of(tensor):
        yield block.to("cpu", copy=True).numpy().data  # numpy would pin the live tensor's storage to its size for good


def _open(file: Path | bytes) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    if isinstance(file, bytes):
        return load(file), read_header(partial(read_pieces, [memoryview(file)]))[1]
    with safe_open(file, "pt") as opened:
        return {key: opened.get_tensor(key) for key in opened.offset_keys()}, opened.metadata()


def _as_file(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> Pieces:
    entries = aligned_order({key: _entry(tensor) for key, tensor in tensors.items()})
    contents = [bytes_of(tensors[key], 0, entry.size).numpy().data for key, entry in entries.items() if entry.size]
    return [memoryview(header_for(entries, metadata)), *contents]


def _entry(tensor: torch.Tensor) -> Entry:
    return Entry(_type_name(tensor.dtype), list(tensor.shape), 0, tensor.nbytes)


@cache
def _type_name(dtype: torch.dtype) -> str:
    """safetensors' table of type names is private, so we have it write a tensor and read the name back."""
    content = memoryview(save({"one": torch.empty(1, dtype=dtype, device="cpu")}))
    return read_header(partial(read_pieces, [content]))[0]["one"].dtype
