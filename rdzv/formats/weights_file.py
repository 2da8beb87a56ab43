"""A checkpoint's weights as one safetensors file, without torch."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from rdzv.base.errors import RdzvError
from rdzv.formats.manifest import MODEL, MODEL_FILE, File, Manifest, lone_name
from rdzv.formats.tensor_file import LONE_TENSOR, Entry, aligned_order, blocks_at, header_for, read_header, read_path

# In the weights' metadata: the files that transformers and peft load beside them, and peft's name for each key.
MODEL_CONFIG, ADAPTER_CONFIG, ADAPTER_NAMES = "config.json", "adapter_config.json", "adapter_names"
GENERATION_CONFIG = "generation_config.json"

Locate = Callable[[str], Path]
"""Where a checkpoint's file of this name is."""


def files_with_weights(manifest: Manifest) -> dict[str, File]:
    if manifest.kept:
        raise RdzvError(f"This run holds {manifest.kept}, which its script wrote. Get it with: rdzv export RUN FOLDER")
    return {MODEL_FILE: manifest.files[MODEL_FILE]} | {lone_name(each): each for each in _unchanged(manifest).values()}


def weights_file(manifest: Manifest, locate: Locate, names: Mapping[str, str] | None = None) -> Iterator[bytes]:
    """Its content, a block at a time. With `names`, it has only those, each with the tensor of the key it maps to."""
    read_changed = partial(read_path, locate(MODEL_FILE))
    unchanged = _unchanged(manifest)
    if not (unchanged or names):  # byte for byte, since `trainer.init_from` goes by the file's hash
        yield from blocks_at(read_changed, 0, manifest.files[MODEL_FILE].size)
        return
    entries: dict[str, Entry]
    entries, metadata = read_header(read_changed)
    reads = dict.fromkeys(entries, read_changed)
    for key, file in unchanged.items():
        reads[key] = partial(read_path, locate(lone_name(file)))
        entries[key] = read_header(reads[key])[0][LONE_TENSOR]
    if names:
        entries, metadata = {name: entries[key] for name, key in names.items()}, {"format": "pt"}
        reads = {name: reads[key] for name, key in names.items()}
    entries = aligned_order(entries)
    yield header_for(entries, metadata)
    for key, entry in entries.items():
        yield from blocks_at(reads[key], entry.offset, entry.size)


def _unchanged(manifest: Manifest) -> dict[str, File]:
    prefix = f"{MODEL}/"
    return {path.removeprefix(prefix): file for path, file in manifest.unchanged.items() if path.startswith(prefix)}
