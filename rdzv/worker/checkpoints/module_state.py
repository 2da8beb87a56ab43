"""Loading a module's saved state exactly, also where `load_state_dict` alone would refuse it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from rdzv.base.errors import RdzvError
from rdzv.formats.tensor_bytes import checksums


def load_module(module: nn.Module, saved: Mapping[str, Any]) -> None:
    _make_room(module, saved)
    # A module's own state_dict carries its version; without that, loading takes ours for an old one.
    content = module.state_dict()
    missing = [key for key in content if key not in saved]
    content.clear()
    for key, value in saved.items():
        content[key] = value if torch.is_tensor(value) and not key.endswith("_extra_state") else _own(value)
    with suppress(RuntimeError):
        module.load_state_dict(content)
        return

    # A 4-bit layer saves keys that it does not load, and a model may save fewer keys than it loads.
    try:
        refused = module.load_state_dict(content, strict=False).unexpected_keys
    except RuntimeError as error:
        raise _misfit(" ".join(str(error).split("\n\t")[1:2]) or str(error)) from error
    if missing:
        raise _misfit(f"it lacks {missing[0]}.")
    _write_through(module, {key: saved[key] for key in refused})


def _make_room(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """A buffer may have grown, or have been None or absent, until a forward pass set it."""
    own, owners = module.state_dict(), dict(module.named_modules(remove_duplicate=False))
    buffers = dict(module.named_buffers(remove_duplicate=False))
    for key, value in saved.items():
        prefix, _, name = key.rpartition(".")
        if not (isinstance(value, torch.Tensor) and prefix in owners):
            continue
        if (buffer := buffers.get(key)) is not None:
            if (buffer.shape, buffer.dtype) != (value.shape, value.dtype) or _is_expanded(buffer):
                setattr(owners[prefix], name, torch.empty_like(value, device=buffer.device))
        elif key not in own and getattr(owners[prefix], name, None) is None:
            nearest = next(iter([*owners[prefix].parameters(), *module.parameters()]), value)
            with suppress(KeyError):  # an attribute that is no buffer
                owners[prefix].register_buffer(name, torch.empty_like(value, device=nearest.device))


def _is_expanded(buffer: torch.Tensor) -> bool:
    return buffer.layout == torch.strided and 0 in buffer.stride()


def _own(extra_state: Any) -> Any:
    """A module keeps the tensors in its extra state as they are given, so they must not be views of a file."""
    match extra_state:
        case torch.Tensor():
            return extra_state.clone()
        case dict():
            return type(extra_state)({key: _own(value) for key, value in extra_state.items()})
        case list() | tuple():
            return type(extra_state)(map(_own, extra_state))
    return extra_state


@torch.no_grad()
def _write_through(module: nn.Module, refused: Mapping[str, Any]) -> None:
    """A state_dict's tensors share their memory with the module's. Where one does not, it must be equal already."""
    own = module.state_dict()
    for key, value in refused.items():
        if torch.is_tensor(value) and torch.is_tensor(own.get(key)) and own[key].shape == value.shape:
            own[key].copy_(value)
    own = module.state_dict()
    for key, value in refused.items():
        if key not in own:
            raise _misfit(f"the model has no {key}.")
        if not _is_same(own[key], value):
            raise _misfit(f"the model saves {key} but does not load it, and its own value is another.")


def _is_same(first: Any, second: Any) -> bool:
    if torch.is_tensor(first) and torch.is_tensor(second):
        return first.is_meta or checksums({"": first}) == checksums({"": second})
    return bool(first == second)


def _misfit(problem: str) -> RdzvError:
    return RdzvError(
        f"The saved state does not fit this model: {problem} "
        "Build the model as the run did, or start a new run under another name."
    )
