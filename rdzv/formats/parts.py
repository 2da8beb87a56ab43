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
    """Given one part's manifest, make the whole, if all the parts are here. True if this call made it."""
    part = manifest.part
    assert part
    parts = [part.model_copy(update={"rank": rank}) for rank in range(part.size)]
    sources = [part_dir(folder, each).folder / manifest.name for each in parts]
    with FileLock(folder.parts / ".lock"):
        if not all(map(Path.exists, sources)):
            return False
        shelf = CheckpointDir(folder.checkpoints, say)
        with shelf.scratch() as scratch:
            try:
                _join(sources, scratch)
            except FileNotFoundError:  # a newer part has just taken the place of one
                return False
            except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
                raise Damaged(f"the parts of {manifest.name} do not fit together") from error
            shelf.commit(scratch, manifest.model_copy(update={"part": None, "files": describe_files(scratch)}), keep)
    discard_parts(folder, manifest, except_team=part.team)
    return True


def discard_parts(folder: RunFolder, whole: Manifest, except_team: str = "") -> None:
    """Those that are no newer than a whole checkpoint. A team at work may be writing its next ones."""
    with FileLock(folder.parts / ".lock"):
        for shelf in part_dirs(folder):
            shelf.remove([each for each in shelf.manifests() if each.position.order <= whole.position.order])
            if not shelf.manifests() and shelf.folder.name.partition("-")[0] != except_team:
                with suppress(OSError):  # a part may be arriving in it
                    is_abandoned = time.time() - shelf.folder.stat().st_mtime > timeouts.abandoned_scratch
                    shutil.rmtree(shelf.folder) if is_abandoned else shelf.folder.rmdir()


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
        cuts = {path: dim for content in contents for path, dim in content["cuts"].items()}
        tree = {name: reduce(_merged, [each["whole"][name] for each in contents]) for name in contents[0]["whole"]}
        model_cuts = {path.removeprefix("model/"): dim for path, dim in cuts.items() if path.startswith("model/")}
        _write(target / MODEL_FILE, pieces[MODEL_FILE], model_cuts, {"format": "pt"})
        _write(target / STATE_FILE, pieces[STATE_FILE], cuts, {"tree": json.dumps(tree)})


def _merged(first: Any, second: Any) -> Any:
    """Dicts are united, as an optimizer has state only for its own worker's layers. Else the first one counts."""
    match first, second:
        case {"dict": firsts}, {"dict": seconds}:
            items = {json.dumps(key): [key, value] for key, value in firsts}
            for key, value in seconds:
                earlier = items.get(json.dumps(key))
                items[json.dumps(key)] = [key, _merged(earlier[1], value) if earlier else value]
            return {"dict": list(items.values())}
    return first


def _write(path: Path, pieces: Mapping[str, list[_Piece]], cuts: Mapping[str, int], metadata: dict[str, str]) -> None:
    """A tensor that was not cut is taken from the first worker that holds it."""
    used = {key: found if key in cuts else found[:1] for key, found in pieces.items()}
    wholes = {key: _whole([entry for _, entry in found], cuts.get(key)) for key, found in used.items()}
    # The widest types first, so that each tensor is aligned.
    order = sorted(wholes, key=lambda key: (-(wholes[key].size // max(1, prod(wholes[key].shape))), key))
    with path.open("wb") as target:
        target.write(header_for({key: wholes[key] for key in order}, metadata))
        for key in order:
            rows = prod(wholes[key].shape[: cuts.get(key, 0)]) if wholes[key].size else 0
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
        raise ValueError("pieces of unlike shapes or types")
    return Entry(entries[0].dtype, shape, 0, size)
