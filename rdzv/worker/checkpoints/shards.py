"""State of which a worker holds only a part: DTensors are sharded, and meta tensors are elsewhere."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from math import ceil
from typing import Any

import torch
from safetensors.torch import load
from torch import nn

from rdzv.base.devices import read_numbers
from rdzv.base.errors import RdzvError
from rdzv.formats.manifest import MODEL, MODEL_FILE, STATE_FILE, Manifest, lone_name
from rdzv.formats.snapshot import Snapshot
from rdzv.formats.tensor_file import LONE_TENSOR, Entry, Read, header_for, read_header
from rdzv.worker.checkpoints.state import TRAINING_WEIGHTS, State

READ_BYTES = 4 << 20


class Shards(State):
    def held(self) -> dict[str, nn.Parameter]:
        return {name: parameter for parameter, name in self.names.items() if not parameter.is_meta}

    def has_nan(self) -> bool:
        return any(read_numbers([local(parameter).sum().isnan() for parameter in self.held().values()]))

    def capture(self, with_optimizers: bool = True) -> Snapshot:
        """This worker's part, with what it takes to join it to the others."""
        whole = super().capture(with_optimizers)
        held = {path: tensor for path, tensor in whole.tensors.items() if not tensor.is_meta}
        cuts = {path: dim for path, tensor in held.items() if (dim := shard_dim(tensor)) is not None}
        return Snapshot({path: local(tensor) for path, tensor in held.items()}, {"whole": whole.tree, "cuts": cuts})

    def read_from(self, manifest: Manifest, read: Callable[[str, int, int], bytes]) -> None:
        """Take this worker's part from a whole checkpoint."""
        require_all_weights(manifest)
        stored = StoredTensors(manifest, read, self)
        self.restore(Snapshot(stored, stored.tree))


def require_all_weights(manifest: Manifest) -> None:
    if manifest.reloaded:
        raise RdzvError(
            "This run's checkpoints leave out its pretrained weights, which a sharded model cannot load by itself. "
            "Go on with the whole model on each worker, or start a new run under another name."
        )


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers that are on this worker, sharing their memory."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "placements") else tensor  # type: ignore[attr-defined]


def shard_dim(tensor: torch.Tensor) -> int | None:
    """The dimension along which it is sharded, if it is."""
    placements: Any = getattr(tensor, "placements", ())
    if all(each.is_replicate() for each in placements):
        return None
    if len(placements) > 1 or not placements[0].is_shard():
        raise RdzvError(f"A tensor is laid out as {placements}. Only Shard and Replicate on one mesh dimension work.")
    return int(placements[0].dim)


class StoredTensors(Mapping[str, torch.Tensor]):
    """Each tensor is read when it is asked for, and comes laid out like the one that it belongs to."""

    def __init__(self, manifest: Manifest, read: Callable[[str, int, int], bytes], state: State) -> None:
        self._live = {key: value for key, value in state.model.state_dict().items() if torch.is_tensor(value)}
        self._parameters = {name: parameter for parameter, name in state.names.items()}
        self._entries: dict[str, tuple[Read, Entry]] = {}
        for name, prefix in ((MODEL_FILE, f"{MODEL}/"), (STATE_FILE, "")):
            entries, metadata = read_header(file := partial(read, name))
            self._entries |= {prefix + key: (file, entry) for key, entry in entries.items()}
        self.tree = json.loads(metadata["tree"])
        for path, stored in manifest.unchanged.items():
            file = partial(read, lone_name(stored))
            self._entries[path] = file, read_header(file)[0][LONE_TENSOR]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, path: str) -> torch.Tensor:
        read, entry = self._entries[path]
        tensor = self._room_for(path, entry)
        if not tensor.is_meta:
            _fill(tensor, read, entry)
        return tensor

    def _room_for(self, path: str, entry: Entry) -> torch.Tensor:
        dtype, (owner, _, key) = _dtype(entry.dtype), path.partition("/")
        live = self._live.get(key) if owner in (MODEL, TRAINING_WEIGHTS) else None
        if live is not None and list(live.shape) == entry.shape:
            is_for_evaluation = owner == MODEL and f"{TRAINING_WEIGHTS}/{key}" in self._entries
            return torch.empty_like(live, dtype=dtype) if is_for_evaluation else live
        match path.split("/"):
            case [_, "state", name, *_] if name in self._parameters and entry.shape:  # an optimizer's
                parameter = self._parameters[name]
                if list(parameter.shape) == entry.shape:
                    return torch.empty_like(parameter, dtype=dtype)
        return torch.empty(entry.shape, dtype=dtype, device="cpu")


def _fill(tensor: Any, read: Read, entry: Entry) -> None:
    target, dim, shape = torch.atleast_1d(local(tensor)), shard_dim(tensor), entry.shape or [1]
    if not target.numel():
        return
    first = 0 if dim is None else ceil(shape[dim] / tensor.device_mesh.size()) * tensor.device_mesh.get_local_rank()
    row_bytes = entry.size // shape[0]
    offset = entry.offset + (first * row_bytes if dim == 0 else 0)
    for rows in target.split(max(1, READ_BYTES // row_bytes)):
        content = bytearray(read(offset, len(rows) * row_bytes))
        stored = torch.frombuffer(content, dtype=_dtype(entry.dtype)).view(len(rows), *shape[1:])
        rows.copy_(stored.narrow(dim, first, rows.shape[dim]) if dim else stored)
        offset += len(content)


@cache
def _dtype(name: str) -> torch.dtype:
    """safetensors keeps its table of types to itself, so it is given an empty tensor to read."""
    return load(header_for({"empty": Entry(name, [0], 0, 0)}, {}))["empty"].dtype
