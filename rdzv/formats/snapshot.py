"""Training state as plain tensors plus JSON, for checkpoints and heals alike. Nothing is pickled."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save, save_file

from rdzv.base.devices import read_numbers
from rdzv.base.errors import RdzvError
from rdzv.base.identity import digest
from rdzv.formats.manifest import MODEL_FILE, STATE_FILE, FileName
from rdzv.formats.tensor_file import Entry, Pieces, header_for, read_header, read_pieces

MODEL = "model"


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass(frozen=True)
class Snapshot:
    tensors: Mapping[str, torch.Tensor]  # by path, such as `model/head.weight`
    tree: Any  # JSON, with the paths in place of the tensors

    def copied_to_host(self) -> "Snapshot":
        layout = torch.contiguous_format
        copies = {path: tensor.to("cpu", copy=True, memory_format=layout) for path, tensor in self.tensors.items()}
        return Snapshot(copies, self.tree)

    def fingerprint(self) -> str:
        """Equal for equal bits, on any device. It sums the bits as integers, so the order cannot matter."""
        return digest([self.tree, read_numbers([_sum_of_bits(self.tensors[path]) for path in sorted(self.tensors)])])

    def write(self, folder: Path) -> None:
        try:
            for name, (tensors, metadata) in self._by_file().items():
                save_file(tensors, folder / name, metadata)
        except SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error

    def as_files(self) -> dict[FileName, Pieces]:
        """What `write` would put on disk. It shares the tensors' memory, where safetensors' `save` would copy it."""
        return {name: _as_file(tensors, metadata) for name, (tensors, metadata) in self._by_file().items()}

    @staticmethod
    def from_files(files: Mapping[FileName, bytes]) -> "Snapshot":
        weights = {f"{MODEL}/{key}": tensor for key, tensor in load(files[MODEL_FILE]).items()}
        metadata = read_header(partial(read_pieces, [memoryview(files[STATE_FILE])]))[1]
        return Snapshot(weights | load(files[STATE_FILE]), json.loads(metadata["tree"]))

    @staticmethod
    def read(folder: Path) -> "Snapshot":
        tensors: dict[str, torch.Tensor] = {}
        for name, prefix in ((MODEL_FILE, f"{MODEL}/"), (STATE_FILE, "")):
            with safe_open(folder / name, "pt") as file:
                tensors |= {prefix + key: file.get_tensor(key) for key in file.offset_keys()}
                metadata = file.metadata()
        return Snapshot(tensors, json.loads(metadata["tree"]))

    def _by_file(self) -> dict[FileName, tuple[dict[str, torch.Tensor], dict[str, str]]]:
        prefix = f"{MODEL}/"
        weights = {path.removeprefix(prefix): t for path, t in self.tensors.items() if path.startswith(prefix)}
        rest = {path: tensor for path, tensor in self.tensors.items() if not path.startswith(prefix)}
        return {MODEL_FILE: (weights, {"format": "pt"}), STATE_FILE: (rest, {"tree": json.dumps(self.tree)})}


def _as_file(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> Pieces:
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))  # so that each is aligned
    entries = {key: Entry(_type_name(each.dtype), list(each.shape), 0, each.nbytes) for key, each in ordered.items()}
    contents = [each.view(-1).view(torch.uint8).numpy().data for each in ordered.values() if each.numel()]
    return [memoryview(header_for(entries, metadata)), *contents]


@cache
def _type_name(dtype: torch.dtype) -> str:
    """safetensors' table of type names is private, so we have it write a tensor and read the name back."""
    content = memoryview(save({"one": torch.empty(1, dtype=dtype, device="cpu")}))
    return read_header(partial(read_pieces, [content]))[0]["one"].dtype


def encode(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Returns `value` as JSON. Its tensors are added to `tensors`, under paths that start with `path`."""
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        entries = value.to_sparse().coalesce()
        parts = [entries.indices(), entries.values(), list(value.shape), str(value.layout).removeprefix("torch.")]
        return {"sparse": encode(parts, path, tensors)}
    if isinstance(value, torch.Tensor):
        tensors[path] = value.detach()
        return {"tensor": path}
    if isinstance(value, Mapping):
        items = [[encode(key, path, {}), encode(item, f"{path}/{key}", tensors)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple):
        items = [encode(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise RdzvError(
        f"{path} is a {type(value).__name__}, which cannot be saved without pickle. "
        "Keep tensors, numbers, strings, lists and dicts in a state_dict."
    )


def decode(value: Any, tensors: Mapping[str, torch.Tensor], copy: bool) -> Any:
    """Undoes `encode`. Use `copy` for an optimizer: it keeps its tensors, so they must not be views of a file."""
    match value:
        case {"tensor": path}:
            return tensors[path].clone() if copy else tensors[path]
        case {"dict": items} | {"counter": items}:
            decoded = {decode(key, tensors, copy): decode(item, tensors, copy) for key, item in items}
            return Counter(decoded) if "counter" in value else decoded
        case {"sparse": parts}:
            indices, values, shape, layout = decode(parts, tensors, copy=True)
            entries = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
            return entries.to_sparse(layout=getattr(torch, layout))
        case {"tuple": items}:
            return tuple(decode(item, tensors, copy) for item in items)
        case list():
            return [decode(item, tensors, copy) for item in value]
    return value


def _sum_of_bits(tensor: torch.Tensor) -> torch.Tensor:
    integers = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
    return tensor.contiguous().view(-1).view(integers).sum(dtype=torch.int32)  # wraps around
