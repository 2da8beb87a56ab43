"""Joining the parts that a Team's workers saved into one ordinary checkpoint, in little memory."""

import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial, reduce
from math import prod
from pathlib import Path
from typing import Any

from filelock import FileLock

from rdzv.base.console import say
from rdzv.base.paths import RunFolder
from rdzv.base.timeouts import timeouts
from rdzv.formats.checkpoint_dir import CheckpointDir, locate
from rdzv.formats.manifest import (
    MANIFEST,
    MODEL,
    MODEL_FILE,
    STATE_FILE,
    Damaged,
    Manifest,
    Part,
    Unchanged,
    describe_files,
    lone_name,
)
from rdzv.formats.tensor_file import (
    LONE_TENSOR,
    Entry,
    Read,
    aligned_order,
    blocks_at,
    header_for,
    read_file,
    read_header,
    read_path,
)
from rdzv.formats.unchanged_files import UnchangedFiles

_Piece = tuple[Read, Entry]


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
                unchanged = _join(sources, scratch, checkpoints.unchanged)
            except FileNotFoundError:  # a newer part has just taken the place of one
                return False
            except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
                raise Damaged(f"the parts of {manifest.name} do not fit together") from error
            changes = {"part": None, "files": describe_files(scratch), "unchanged": unchanged}
            checkpoints.commit(scratch, manifest.model_copy(update=changes), keep)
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
                _remove_unless_in_use(parts)


def _remove_unless_in_use(parts: CheckpointDir) -> None:
    with suppress(OSError):
        is_arriving = any(path.is_dir() and path != parts.unchanged.folder for path in parts.folder.iterdir())
        if not is_arriving or time.time() - parts.folder.stat().st_mtime > timeouts.abandoned_scratch:
            shutil.rmtree(parts.folder)


def _join(sources: Sequence[Path], target: Path, store: UnchangedFiles) -> dict[str, Unchanged]:
    """Gives the tensors that are unchanged in every part, which go to `store`."""
    with ExitStack() as opened:
        pieces: dict[str, list[_Piece]] = defaultdict(list)
        changed: set[str] = set()
        contents, metadata = [], {}
        for source in sources:
            for name, prefix in ((MODEL_FILE, f"{MODEL}/"), (STATE_FILE, "")):
                read = partial(read_file, opened.enter_context((source / name).open("rb")))
                entries, metadata[name] = read_header(read)
                for key, entry in entries.items():
                    pieces[prefix + key].append((read, entry))
                    changed.add(prefix + key)
            for path, file in Manifest.from_text((source / MANIFEST).read_bytes()).unchanged.items():
                read = partial(read_path, locate(source, lone_name(file)))
                pieces[path].append((read, read_header(read)[0][LONE_TENSOR]))
            contents.append(json.loads(metadata[STATE_FILE]["tree"]))
        shard_dims = {path: dim for content in contents for path, dim in content["cuts"].items()}
        tree = {name: reduce(_merged, [each["whole"][name] for each in contents]) for name in contents[0]["whole"]}

        def joined(paths: Mapping[str, str], metadata: Mapping[str, str]) -> Iterator[bytes]:
            return _file_of({key: (pieces[path], shard_dims.get(path)) for key, path in paths.items()}, metadata)

        weights = {path.removeprefix(f"{MODEL}/"): path for path in changed if path.startswith(f"{MODEL}/")}
        rest = {path: path for path in changed - set(weights.values())}
        with (target / MODEL_FILE).open("wb") as model_file, (target / STATE_FILE).open("wb") as state_file:
            model_file.writelines(joined(weights, metadata[MODEL_FILE]))
            state_file.writelines(joined(rest, {"tree": json.dumps(tree)}))
        stored = {path: store.add(joined({LONE_TENSOR: path}, {})) for path in sorted(pieces.keys() - changed)}
        return {path: Unchanged(**file.model_dump()) for path, file in stored.items()}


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


def _file_of(tensors: Mapping[str, tuple[list[_Piece], int | None]], metadata: Mapping[str, str]) -> Iterator[bytes]:
    """Each tensor comes with the dimension of its shards. One without is taken from the first worker that holds it."""
    used = {key: (pieces[:1] if dim is None else pieces, dim) for key, (pieces, dim) in tensors.items()}
    wholes = aligned_order({key: _whole([entry for _, entry in pieces], dim) for key, (pieces, dim) in used.items()})
    yield header_for(wholes, metadata)
    for key, whole in wholes.items():
        pieces, dim = used[key]
        rows = prod(whole.shape[: dim or 0]) if whole.size else 0
        for row in range(rows):
            for read, entry in pieces:
                yield from blocks_at(read, entry.offset + row * (entry.size // rows), entry.size // rows)


def _whole(entries: Sequence[Entry], dim: int | None) -> Entry:
    shape = list(entries[0].shape)
    if dim is not None:
        shape[dim] = sum(entry.shape[dim] for entry in entries)
    size = sum(entry.size for entry in entries)
    if size and (size % prod(shape) or len({entry.dtype for entry in entries}) > 1):
        raise ValueError("the shards differ in shape or type")
    return Entry(entries[0].dtype, shape, 0, size)
