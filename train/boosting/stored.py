"""Trees in a checkpoint: arrays of bytes, so that they are saved and exported as any weights are."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

import rdzv
from train.boosting.libraries import Array

FORMAT_VERSION = 1


class Stored(NamedTuple):
    library: str
    columns: str  # as JSON
    booster: bytes  # in the library's own format

    def to_arrays(self) -> dict[str, Array]:
        contents = {"library": self.library.encode(), "columns": self.columns.encode(), "booster": self.booster}
        arrays = {name: np.frombuffer(bytearray(content), np.uint8) for name, content in contents.items()}
        return arrays | {"format_version": np.array([FORMAT_VERSION], np.uint8)}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Any]) -> "Stored":
        library, columns, booster, version = (np.asarray(arrays[name]).tobytes() for name in _NAMES)
        if version[0] > FORMAT_VERSION:
            raise rdzv.RdzvError(f"These trees have format {version[0]}, which this rdzv cannot read. Update it.")
        return Stored(library.decode(), columns.decode(), booster)


_NAMES = (*Stored._fields, "format_version")


def read_stored(source: str, directory: str) -> Stored:
    """Those of a run, or of a file from `rdzv export`."""
    path = Path(source).expanduser() if source.endswith(".safetensors") else rdzv.fetch_weights(source, directory)
    return read_stored_file(path, source, wanted="train/trees.py")


def read_stored_file(path: Path, source: str, wanted: str) -> Stored:
    """`wanted`: the kinds of run that the caller takes, for the error."""
    try:
        with safe_open(path, "np") as file:
            if not set(_NAMES) <= set(file.keys()):
                raise rdzv.RdzvError(f"{source} holds no trees. Name a run of {wanted}, or its export.")
            return Stored.from_arrays({name: file.get_tensor(name) for name in _NAMES})
    except (OSError, SafetensorError) as error:
        raise rdzv.RdzvError(f"Cannot read {path}: {error}. `rdzv export` writes such a file.") from error
