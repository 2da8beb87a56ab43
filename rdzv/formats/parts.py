"""Joining the parts that a Team's workers saved into one ordinary checkpoint, in little memory."""

import json
import shutil
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial, reduce
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock

from rdzv.base.console import say
from rdzv.base.paths import RunFolder
from rdzv.base.timeouts import timeouts
from rdzv.formats.checkpoint_dir import CheckpointDir
from rdzv.formats.manifest import MODEL_FILE, STATE_FILE, Damaged, Manifest, Part, describe_files
from rdzv.formats.tensor_file import Entry, header_for, read_file, read_header

COPY_BYTES = 4 << 20

_Piece = tuple[BinaryIO, Entry]


def part_dir(folder: RunFolder, part: Part) -> CheckpointDir:
    return CheckpointDir(folder.parts / f"{part.team}-{part.rank}", say)


def part_dirs(folder: RunFolder) -> list[CheckpointDir]:
    return [CheckpointDir(path, say) for path in sorted(folder.parts.glob("*-*/"))]


def assemble(folder: RunFolder, manifest: Manifest, keep: int) -> bool:
    """Join the checkpoint that one part's manifest belongs to, if all its parts are here. True if this call did."""
    part = manifest.part
    assert part
    parts = [part.model_copy(update={"rank": rank}) for rank in range(part.size)]
    sources = [part_dir(folder, each).folder / manifest.name for each in parts]
    with FileLock(folder.parts / ".lock"):
        if not all(map(Path.exists, sources)):
            return False
        checkpoints = CheckpointDir(folder.checkpoints, say)
        with checkpoints.scratch() as scratch:
            try:
                _join(sources, scratch)
            except FileNotFoundError:  # a newer part has just taken the place of one
                return False
            except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
                raise Damaged(f"the parts of {manifest.name} do not fit together") from error
            whole = manifest.model_copy(update={"part": None, "files": describe_files(scratch)})
            checkpoints.commit(scratch, whole, keep)
    discard_parts(folder, manifest, except_team=part.team)
    return True


def discard_parts(folder: RunFolder, whole: Manifest, except_team: str = "") -> None:
    """Remove the parts that are no newer than a whole checkpoint, and the folders that this empties.

    The folders of `except_team` stay, because its workers may be writing their next parts.
    """
    with FileLock(folder.parts / ".lock"):
        for parts in part_dirs(folder):
            parts.remove([each for each in parts.manifests() if each.position.order <= whole.position.order])
            if not parts.manifests() and parts.folder.name.partition("-")[0] != except_team:
                _remove_unless_in_use(parts.folder)


def _remove_unless_in_use(folder: Path) -> None:
    with suppress(OSError):
        if time.time() - folder.stat().st_mtime > timeouts.abandoned_scratch:
            shutil.rmtree(folder)
        else:
            folder.rmdir()  # fails if a part is arriving in it


def _join(sources: Sequence[Path], target: Path) -> None:
    with ExitStack() as opened:
        pieces: dict[str, dict[str, list[_Piece]]] = {MODEL_FILE: defaultdict(list), STATE_FILE: defaultdict(list)}
        contents = []
        for source in sources:
            for name, found in pieces.items():
                file = opened.enter_context((source / name).open("rb"))
                entries, metadata = read_header(partial(read_file, file))
                for key, entry in entries.items():
                    found[key].append((file, entry))
            contents.append(json.loads(metadata["tree"]))
        shard_dims = {path: dim for content in contents for path, dim in content["cuts"].items()}
        tree = {name: reduce(_merged, [each["whole"][name] for each in contents]) for name in contents[0]["whole"]}
        model_dims = {path.removeprefix("model/"): dim for path, dim in shard_dims.items() if path.startswith("model/")}
        _write(target / MODEL_FILE, pieces[MODEL_FILE], model_dims, {"format": "pt"})
        _write(target / STATE_FILE, pieces[STATE_FILE], shard_dims, {"tree": json.dumps(tree)})


def _merged(first: Any, second: Any) -> Any:
    """Dicts are merged, as an optimizer has state only for its worker's layers. Of other values, the first wins."""
    match first, second:
        case {"dict": firsts}, {"dict": seconds}:
            items = {json.dumps(key): [key, value] for key, value in firsts}
            for key, value in seconds:
                earlier = items.get(json.dumps(key))
                items[json.dumps(key)] = [key, _merged(earlier[1], value) if earlier else value]
            return {"dict": list(items.values())}
    return first


def _write(path: Path, pieces: Mapping[str, list[_Piece]], dims: Mapping[str, int], metadata: dict[str, str]) -> None:
    """`dims` has the dimension of each sharded tensor. Any other is taken from the first worker that holds it."""
    used = {key: found if key in dims else found[:1] for key, found in pieces.items()}
    wholes = {key: _whole([entry for _, entry in found], dims.get(key)) for key, found in used.items()}
    # The widest types first, so that each tensor is aligned.
    order = sorted(wholes, key=lambda key: (-(wholes[key].size // max(1, prod(wholes[key].shape))), key))
    with path.open("wb") as target:
        target.write(header_for({key: wholes[key] for key in order}, metadata))
        for key in order:
            rows = prod(wholes[key].shape[: dims.get(key, 0)]) if wholes[key].size else 0
            for row in range(rows):
                for file, entry in used[key]:
                    first, end = (entry.offset + at * (entry.size // rows) for at in (row, row + 1))
                    for offset in range(first, end, COPY_BYTES):
                        target.write(read_file(file, offset, min(COPY_BYTES, end - offset)))


def _whole(entries: Sequence[Entry], dim: int | None) -> Entry:
    shape = list(entries[0].shape)
    if dim is not None:
        shape[dim] = sum(entry.shape[dim] for entry in entries)
    size = sum(entry.size for entry in entries)
    if size and (size % prod(shape) or len({entry.dtype for entry in entries}) > 1):
        raise ValueError("the shards differ in shape or type")
    return Entry(entries[0].dtype, shape, 0, size)
