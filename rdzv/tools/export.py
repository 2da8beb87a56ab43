"""`rdzv export`. A checkpoint keeps the weights in files of their own, so this needs no torch."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.base.files import replacing
from rdzv.base.paths import RunFolder
from rdzv.client.fetching import find_hub, retry_if_damaged
from rdzv.client.hub import Hub
from rdzv.client.weights import Choice, download_weights
from rdzv.formats.checkpoint_dir import CheckpointDir, locate
from rdzv.formats.manifest import Manifest
from rdzv.formats.weights_file import weights_file


def export(
    folder: RunFolder, target: Path, best: bool = False, step: int | None = None, endpoint: str | None = None
) -> Manifest:
    """From `folder` or, given its endpoint, from a coordinator."""
    if target.suffix != ".safetensors":
        raise RdzvError(f"The weights are written as safetensors, so name the file {target.stem}.safetensors.")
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
    _require_whole_model(choice.run, manifest)
    _write(target, weights_file(manifest, partial(locate, folder.checkpoints / manifest.name)))
    return manifest


def _from_hub(hub: Hub, folder: RunFolder, choice: Choice, target: Path) -> Manifest:
    if not (manifest := choice.on_hub(hub)):
        raise RdzvError(f"Run {choice.run} has no checkpoint on the coordinator. `rdzv runs` lists them.")
    _require_whole_model(choice.run, manifest)
    say(f"Fetching the checkpoint of step {manifest.position.step} from the coordinator.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch:
        here = CheckpointDir(folder.checkpoints, say)
        _write(target, download_weights(hub, choice.run, manifest, here, Path(scratch)))
    return manifest


def _require_whole_model(run: str, manifest: Manifest) -> None:
    if manifest.reloaded:
        raise RdzvError(
            f"The checkpoints of {run} leave out its pretrained weights, so the file would not be the whole model. "
            f"For the adapter, run: python train/export.py {run} FOLDER. For the whole model, add --merge. "
            "With a task of your own, rdzv.fetch_weights gives what was trained."
        )


def _write(target: Path, content: Iterable[bytes]) -> None:
    with replacing(target) as scratch, scratch.open("wb") as file:
        file.writelines(content)
