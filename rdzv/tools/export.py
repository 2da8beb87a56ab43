"""`rdzv export`. A checkpoint keeps the weights in files of their own, so this needs no torch."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.base.files import replacing
from rdzv.base.paths import RunFolder
from rdzv.client.fetching import find_hub, retry_if_damaged
from rdzv.client.hub import Hub
from rdzv.client.weights import Choice, download_files
from rdzv.formats.checkpoint_dir import CheckpointDir, locate
from rdzv.formats.manifest import MODEL_FILE, File, Manifest, lone_name
from rdzv.formats.tensor_file import Read, blocks_at, read_header, read_path
from rdzv.formats.weights_file import (
    ADAPTER_CONFIG,
    ADAPTER_NAMES,
    GENERATION_CONFIG,
    MODEL_CONFIG,
    Locate,
    weights_file,
)

ADAPTER_FILE = "adapter_model.safetensors"

Plan = dict[Path, Callable[[Locate], Iterable[bytes]]]
"""The files to write, each with its content."""


def export(
    folder: RunFolder, target: Path, best: bool = False, step: int | None = None, endpoint: str | None = None
) -> Manifest:
    """From `folder` or, given its endpoint, from a coordinator. For a user's own script, `target` may be a folder."""
    choice = Choice(folder.name, best, step)
    try:
        if endpoint is None:
            return _from_disk(folder, choice, target)
        if not (hub := find_hub(endpoint)):
            raise RdzvError(f"The etcd at {endpoint} has no hub, so it keeps no checkpoints. Export on a node.")
        return retry_if_damaged(partial(_from_hub, hub, folder, choice, target))
    except OSError as error:
        raise RdzvError(f"Cannot write {target}: {error.strerror}.") from error


def _from_disk(folder: RunFolder, choice: Choice, target: Path) -> Manifest:
    if not (manifest := choice.on_disk(CheckpointDir(folder.checkpoints, say))):
        runs = sorted({path.parts[-3] for path in folder.root.glob("runs/*/checkpoints/step-*")})
        elsewhere = "If the runs are elsewhere, pass --dir, or --endpoint for the coordinator's."
        hint = f"These runs have one: {', '.join(runs)}." if runs else elsewhere
        raise RdzvError(f"Run {folder.name} has no checkpoint in {folder.root}. {hint}")
    here = partial(locate, folder.checkpoints / manifest.name)
    _write(_plan(choice.run, manifest, partial(read_path, here(MODEL_FILE)), target), here)
    return manifest


def _from_hub(hub: Hub, folder: RunFolder, choice: Choice, target: Path) -> Manifest:
    if not (manifest := choice.on_hub(hub)):
        raise RdzvError(f"Run {choice.run} has no checkpoint on the coordinator. `rdzv runs` lists them.")
    plan = _plan(choice.run, manifest, partial(hub.read, choice.run, manifest, MODEL_FILE), target)
    say(f"Fetching the checkpoint of step {manifest.position.step} from the coordinator.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        here = CheckpointDir(folder.checkpoints, say)
        _write(plan, download_files(hub, choice.run, manifest, here, Path(scratch)))
    return manifest


def _plan(run: str, manifest: Manifest, read_weights: Read, target: Path) -> Plan:
    """Refuses, if it must, before anything large is fetched."""
    is_file = target.suffix == ".safetensors"
    if manifest.kept:
        if is_file:
            raise RdzvError(f"Run {run} holds {manifest.kept}, as its script wrote it. Name a folder to put that in.")
        return {target / name: partial(_copy, file) for name, file in manifest.unchanged.items()}
    metadata = read_header(read_weights)[1]
    names = json.loads(metadata.get(ADAPTER_NAMES, "null"))
    if manifest.reloaded and not names:
        raise RdzvError(
            f"The checkpoints of {run} leave out its pretrained weights, so the file would not be the whole model. "
            f"For the adapter, run: python train/export.py {run} FOLDER. For the whole model, add --merge. "
            "With a task of your own, rdzv.fetch_weights gives what was trained."
        )
    weights = partial(weights_file, manifest, names=names)
    if is_file:
        return {target: weights}
    if not (configs := metadata.keys() & {ADAPTER_CONFIG, MODEL_CONFIG, GENERATION_CONFIG}):
        raise RdzvError(f"The weights are written as safetensors, so name the file {target.stem}.safetensors.")
    plan: Plan = {target / name: partial(_text, metadata[name]) for name in configs}
    return plan | {target / (ADAPTER_FILE if names else MODEL_FILE): weights}


def _text(text: str, _: Locate) -> Iterable[bytes]:
    return [text.encode()]


def _copy(file: File, locate: Locate) -> Iterable[bytes]:
    return blocks_at(partial(read_path, locate(lone_name(file))), 0, file.size)


def _write(plan: Plan, locate: Locate) -> None:
    for target, content in plan.items():
        with replacing(target) as scratch, scratch.open("wb") as file:
            file.writelines(content(locate))
