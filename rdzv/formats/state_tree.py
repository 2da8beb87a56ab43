"""A `state_dict` as JSON, with paths in place of its tensors. Nothing is pickled."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rdzv.base.errors import RdzvError


def encode(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Returns `value` as JSON. Its tensors are added to `tensors`, under paths that start with `path`."""

    def each_of(items: Any) -> list[Any]:
        return [encode(item, f"{path}/{index}", tensors) for index, item in enumerate(items)]

    match value:
        case torch.Tensor():
            return _encode_tensor(value.detach(), path, tensors)
        case Mapping():
            items = [[encode(key, path, {}), encode(item, f"{path}/{key}", tensors)] for key, item in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": items}
        case list():
            return each_of(value)
        case tuple():
            return {"tuple": each_of(value)}
        case deque():
            return {"deque": [each_of(value), value.maxlen]}
        case set() | frozenset():
            return {"set": each_of(sorted(value, key=repr))}  # their own order differs between processes
        case np.ndarray() if value.dtype.kind in "biufc":
            return {"array": _encode_tensor(torch.from_numpy(value.copy()), path, tensors)}
        case np.generic():
            return encode(value.item(), path, tensors)
        case bytes() | bytearray():
            return {"bytes": encode(np.frombuffer(value, np.uint8), path, tensors)}
        case torch.dtype():
            return {"dtype": str(value).removeprefix("torch.")}
        case None | bool() | int() | float() | str():
            return value
    raise _cannot_save(path, value)


def decode(value: Any, tensors: Mapping[str, torch.Tensor], copy: bool) -> Any:
    """Undoes `encode`. Use `copy` for whatever keeps its tensors, as they must not be views of a file."""
    match value:
        case {"tensor": path}:
            return tensors[path].clone() if copy else tensors[path]
        case {"dict": items} | {"counter": items}:
            decoded = {decode(key, tensors, copy): decode(item, tensors, copy) for key, item in items}
            return Counter(decoded) if "counter" in value else decoded
        case list():
            return [decode(item, tensors, copy) for item in value]
        case {"tuple": items}:
            return tuple(decode(items, tensors, copy))
        case {"deque": [items, most]}:
            return deque(decode(items, tensors, copy), most)
        case {"set": items}:
            return set(decode(items, tensors, copy))
        case {"array": tensor}:
            return decode(tensor, tensors, copy=True).numpy()
        case {"bytes": array}:
            return decode(array, tensors, copy).tobytes()
        case {"dtype": name}:
            return _DTYPES[name]
        case {"complex": pairs}:
            return torch.view_as_complex(decode(pairs, tensors, copy))
        case {"sparse": parts}:
            indices, values, shape, layout = decode(parts, tensors, copy=True)
            entries = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
            return entries.to_sparse(layout=getattr(torch, layout))
    return value


_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


def _encode_tensor(tensor: torch.Tensor, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse().coalesce()
        parts = [entries.indices(), entries.values(), list(tensor.shape), str(tensor.layout).removeprefix("torch.")]
        return {"sparse": encode(parts, path, tensors)}
    if tensor.is_quantized or (hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "placements")):
        raise _cannot_save(path, tensor)
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_complex() and tensor.dtype != torch.complex64:  # safetensors has only that one
        return {"complex": _encode_tensor(torch.view_as_real(tensor), path, tensors)}
    while path in tensors:  # the keys 1 and "1" give the same path
        path += "'"
    tensors[path] = tensor
    return {"tensor": path}


def _cannot_save(path: str, value: Any) -> RdzvError:
    kind = f"tensor of {value.dtype}" if getattr(value, "is_quantized", False) else type(value).__name__
    return RdzvError(
        f"{path} is a {kind}, which cannot be saved without pickle. "
        "Keep plain tensors, arrays, numbers, strings, lists and dicts in a state_dict."
    )
