"""Starting from weights that were trained before."""

import hashlib
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

import rdzv


def read_weights(source: str, output_dir: str = "outputs") -> tuple[dict[str, Tensor], str]:
    """Those of a run or of a `.safetensors` file, and their hash."""
    is_file = source.endswith(".safetensors")
    path = Path(source).expanduser() if is_file else rdzv.fetch_weights(source, Path(output_dir).expanduser())
    try:
        with path.open("rb") as file:
            return load_file(path), hashlib.file_digest(file, "sha256").hexdigest()[:12]
    except OSError as error:
        raise rdzv.RdzvError(f"Cannot read {path}: {error.strerror}. `rdzv share` takes a file to the PCs.") from error
    except SafetensorError as error:
        raise rdzv.RdzvError(f"{path} is not a whole safetensors file ({error}). `rdzv export` writes one.") from error


def load_weights(model: nn.Module, weights: dict[str, Tensor], source: str, reloaded: Collection[str] = ()) -> None:
    """`reloaded`: the keys that `weights` may lack."""
    own = model.state_dict()  # it carries the module's version, and whatever that holds besides tensors
    built = {name: value for name, value in own.items() if isinstance(value, Tensor)}
    problems = [f"They lack {name}." for name in sorted(built.keys() - weights.keys() - set(reloaded))]
    own.update(weights)
    try:
        # A 4-bit layer saves keys that it does not load. That does no harm where they hold what it has.
        for name in model.load_state_dict(own, strict=False).unexpected_keys:
            if name in weights and not (name in built and torch.equal(built[name].cpu(), weights[name])):
                problems.append(f"The model does not load {name}.")
    except RuntimeError as error:
        problems += [line.strip()[:200] for line in str(error).splitlines()[1:]]
    if problems:
        misfit = f"The weights of {source} do not fit this model. Give it that run's task settings."
        raise rdzv.RdzvError("\n  ".join([misfit, *problems[:3]]))
