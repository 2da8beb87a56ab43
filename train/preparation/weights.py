"""Starting from weights that were trained before."""

import hashlib
from pathlib import Path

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


def load_weights(model: nn.Module, weights: dict[str, Tensor], source: str) -> None:
    own = model.state_dict()
    try:
        # A module's own state_dict carries its version, and whatever it holds besides tensors.
        for name in [name for name, value in own.items() if isinstance(value, Tensor)]:
            del own[name]
        own.update(weights)
        model.load_state_dict(own)
    except RuntimeError as error:
        first = [line.strip()[:200] for line in str(error).splitlines()[1:4]]
        raise rdzv.RdzvError(
            "\n  ".join([f"The weights of {source} do not fit this model. Give it that run's task settings.", *first])
        ) from error
