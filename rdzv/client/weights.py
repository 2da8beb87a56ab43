"""Finding a run's weights, on this machine or on the coordinator, and getting them as one file."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rdzv.base.cache import cache_entry
from rdzv.base.console import say
from rdzv.base.errors import RdzvError, Unreachable
from rdzv.base.identity import digest
from rdzv.base.paths import RunFolder
from rdzv.client.fetching import download_verified, find_hub, retry_if_damaged
from rdzv.client.hub import Hub
from rdzv.client.launch import Launch
from rdzv.formats.checkpoint_dir import CheckpointDir, best_of, locate, verify
from rdzv.formats.manifest import MODEL_FILE, Damaged, Manifest
from rdzv.formats.weights_file import Locate, files_with_weights, weights_file

CACHED_FOR_A_RUN = 2  # enough to compare its best weights with its newest


class NotKept(RdzvError):
    """The run has checkpoints in this place, but not the one that is wanted."""


@dataclass(frozen=True)
class Choice:
    """Which of a run's checkpoints is wanted. By default, the newest whole one."""

    run: str
    best: bool = False
    step: int | None = None

    def __post_init__(self) -> None:
        if self.best and self.step is not None:
            raise RdzvError("Ask for the best checkpoint or for a step, not for both.")

    def on_disk(self, checkpoints: CheckpointDir) -> Manifest | None:
        manifest = self._pick(partial(checkpoints.newest_whole, check_unchanged=False), checkpoints.manifests)
        try:
            if manifest and (manifest.unchanged or not self._is_newest):
                verify(checkpoints.folder / manifest.name, manifest)
        except Damaged as damage:
            raise RdzvError(
                f"The checkpoint in {checkpoints.folder} is damaged: {damage}. Take another, or take it "
                "from another machine. If that is the file of an unchanged tensor, the run's own command repairs it."
            ) from damage
        return manifest

    def on_hub(self, hub: Hub) -> Manifest | None:
        return self._pick(partial(hub.newest, self.run), partial(hub.manifests, self.run))

    @property
    def _is_newest(self) -> bool:
        return not self.best and self.step is None

    def _pick(self, newest: Callable[[], Manifest | None], kept: Callable[[], list[Manifest]]) -> Manifest | None:
        if self._is_newest:
            return newest()
        manifests = kept()
        at_step = (each for each in manifests if each.position.step == self.step)
        if (chosen := best_of(manifests) if self.best else next(at_step, None)) or not manifests:
            return chosen
        steps = ", ".join(map(str, sorted({each.position.step for each in manifests})))
        lack = "no best checkpoint, as none was evaluated" if self.best else f"no checkpoint of step {self.step}"
        raise NotKept(f"Run {self.run} has {lack}. It has those of these steps: {steps}.")


def fetch_weights(
    run: str,
    directory: str | Path = "outputs",
    *,
    best: bool = False,
    step: int | None = None,
    endpoint: str | None = None,
) -> Path:
    """A safetensors file with a run's newest weights, its best ones, or those of a step.

    Under torchrun or with an `endpoint`, they are the coordinator's. Otherwise they are this machine's, if it has them.
    The file lacks the run's `Settings.reloaded_weights`.
    """
    choice, checkpoints = Choice(run, best, step), CheckpointDir(RunFolder(Path(directory), run).checkpoints, say)
    not_kept: list[NotKept] = []

    def look(pick: Callable[[], Manifest | None]) -> Manifest | None:
        try:
            return pick()
        except NotKept as error:  # the other place may have it
            not_kept.append(error)
            return None

    local = None if endpoint else look(partial(choice.on_disk, checkpoints))

    def fetch(hub: Hub) -> Path | None:
        if not (manifest := look(partial(choice.on_hub, hub))):
            return None
        say(f"Taking the weights of {run} at step {manifest.position.step}, from the coordinator.")
        return _cached(run, manifest, partial(download_weights, hub, run, manifest, checkpoints))

    try:
        hub = find_hub(endpoint) if Launch.inherited() or not local else None
        if hub and (found := retry_if_damaged(partial(fetch, hub))):
            return found
    except Unreachable as error:
        here = not_kept[0] if not_kept else f"Run {run} has no checkpoint in {directory}."
        raise RdzvError(str(error) if endpoint else f"{here} {error}") from error
    if not local:
        if not_kept:
            raise not_kept[-1]
        nor_here = "" if endpoint else f"in {directory} or "
        raise RdzvError(f"Run {run} has no checkpoint {nor_here}on the coordinator. `rdzv runs` lists them.")
    say(f"Taking the weights of {run} at step {local.position.step}, from {checkpoints.folder}.")
    folder = checkpoints.folder / local.name
    if len(files_with_weights(local)) == 1:
        return folder / MODEL_FILE
    return _cached(run, local, lambda _: weights_file(local, partial(locate, folder)))


def download_weights(hub: Hub, run: str, manifest: Manifest, here: CheckpointDir, scratch: Path) -> Iterator[bytes]:
    """The content of the weights' file."""
    return weights_file(manifest, download_files(hub, run, manifest, here, scratch))


def download_files(hub: Hub, run: str, manifest: Manifest, here: CheckpointDir, scratch: Path) -> Locate:
    """Those with the weights. It fetches what is neither `here` nor left in `scratch` by an earlier call."""
    files = manifest.lone_files if manifest.kept else files_with_weights(manifest)
    paths = {name: here.unchanged.path(file) for name, file in files.items() if here.unchanged.has(file)}
    for name in files.keys() - paths.keys():
        download_verified(files[name], scratch, name, lambda _, target: hub.download(run, manifest, target))
        paths[name] = scratch / name
    return paths.__getitem__


def _cached(run: str, manifest: Manifest, content: Callable[[Path], Iterator[bytes]]) -> Path:
    """Each entry is a whole model, so only the run's last few stay."""

    def fill(unfinished: Path) -> None:
        (scratch := unfinished / "downloads").mkdir(parents=True, exist_ok=True)
        with (unfinished / MODEL_FILE).open("wb") as file:
            file.writelines(content(scratch))
        shutil.rmtree(scratch)

    hashes = [manifest.files[MODEL_FILE].sha256, {path: each.sha256 for path, each in manifest.unchanged.items()}]
    entry = cache_entry(f"weights/{digest(run)}/{digest(hashes, 16)}", fill, label=f"the weights of {run}")
    with suppress(OSError):
        entry.touch()
        others = sorted(set(entry.parent.glob("*/")) - {entry}, key=lambda each: each.stat().st_mtime, reverse=True)
        for old in others[CACHED_FOR_A_RUN - 1 :]:
            shutil.rmtree(old)
    return entry / MODEL_FILE
