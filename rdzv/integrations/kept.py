"""A script's own checkpoints, as opaque files. torchrun carries them to the hub: see `rdzv.torchrun.courier`.

One is stored as a checkpoint whose files are all `unchanged` ones, and whose step counts the calls.
"""

import os
import shutil
import sys
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from pydantic import BaseModel

from rdzv.base.cache import cache_entry
from rdzv.base.console import Waiting, local_rank, say
from rdzv.base.errors import DISK_FIX, RdzvError
from rdzv.base.failures import explain_errors
from rdzv.base.files import rename, sha256_of
from rdzv.base.identity import Identity, digest
from rdzv.base.paths import RunFolder, fit_for_a_run, is_portable
from rdzv.client.fetching import download_verified, find_hub, retry_if_damaged
from rdzv.formats.checkpoint_dir import CheckpointDir
from rdzv.formats.manifest import Damaged, File, Manifest, Position, Unchanged, lone_name
from rdzv.formats.tensor_file import BLOCK_BYTES

KEEPING_VARIABLE = "RDZV_KEEPING"
CHECKPOINTS_KEPT = 3
DIRECTORY = "outputs"


class Keeping(BaseModel, frozen=True):
    """What torchrun tells its workers at each start."""

    directory: Path
    run: str
    resume_from: int  # the same on all nodes; 0: there is no checkpoint
    script: str = ""  # a hash of its text

    @property
    def checkpoints(self) -> CheckpointDir:
        return CheckpointDir(RunFolder(self.directory, self.run).checkpoints, say)


def keep_checkpoint(path: str | os.PathLike[str]) -> None:
    """Copy a checkpoint that the script has just written, a file or a folder. The copy goes to the coordinator.

    Only rank 0's call counts, as only its files are whole. The script may change or delete `path` afterwards.
    """
    keeping, source = _keeping(), Path(path).expanduser().absolute()
    if int(os.environ.get("RANK", local_rank())):
        return
    files, checkpoints = _files_of(source), keeping.checkpoints
    try:
        newest = next(iter(checkpoints.manifests()), None)
        if newest and not newest.kept:
            raise RdzvError(f"{checkpoints.folder} belongs to another kind of run. Give this one another --rdzv_id.")
        manifest = Manifest(
            position=Position(step=1 + max(keeping.resume_from, newest.position.step if newest else 0)),
            identity=Identity(fixed={"checkpoints": "a script's own"}, code={"script": keeping.script}),
            files={},
            kept=source.name,
            unchanged={name: _copy_into(checkpoints, file) for name, file in files.items()},
        )
        with checkpoints.scratch() as scratch:
            checkpoints.commit(scratch, manifest, CHECKPOINTS_KEPT)
    except OSError as error:
        say(f"Warning: cannot keep {source} in {checkpoints.folder}: {error.strerror}. {DISK_FIX}")


def last_checkpoint() -> Path | None:
    """A copy, on this machine, of the newest checkpoint that was kept before this start. All nodes get the same."""
    keeping = _keeping()
    if not keeping.resume_from:
        return None
    manifest, path = retry_if_damaged(partial(_fetch, keeping))
    if not local_rank():
        is_launched = KEEPING_VARIABLE in os.environ
        anew = "give torchrun another --rdzv_id" if is_launched else f"delete {keeping.checkpoints.folder}"
        say(f"Resuming run {keeping.run} from {path.name}. To start over, {anew}.")
        if manifest.identity.code.get("script") != keeping.script:
            say("Warning: another script wrote that checkpoint, or this one before an edit.")
    return path


@cache
def _keeping() -> Keeping:
    explain_errors()
    if text := os.environ.get(KEEPING_VARIABLE):
        return Keeping.model_validate_json(text)
    if int(os.environ.get("WORLD_SIZE", 1)) > int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        raise RdzvError("Several PCs can share a checkpoint only with `make etcd` and torchrun --rdzv_backend=etcd.")
    run = fit_for_a_run(f"{Path(sys.argv[0]).stem}-local")  # a trial must not replace the cluster's run
    keeping = Keeping(directory=Path(DIRECTORY).absolute(), run=run, resume_from=0)
    newest = keeping.checkpoints.newest_whole()
    return keeping.model_copy(update={"resume_from": newest.position.step if newest and newest.kept else 0})


def _files_of(source: Path) -> dict[str, Path]:
    paths = [path for path in [source, *sorted(source.rglob("*"))] if path.is_file()]
    files = {path.relative_to(source.parent).as_posix(): path for path in paths}
    if not files:
        raise RdzvError(f"There is no file in {source}. Call rdzv.keep_checkpoint once the checkpoint is written.")
    if unportable := [name for name in files if not is_portable(name)]:
        raise RdzvError(f"{unportable[0]!r} cannot be a file's name on Windows. Give the checkpoint another name.")
    return files


def _copy_into(checkpoints: CheckpointDir, path: Path) -> Unchanged:
    with path.open("rb") as file:
        return Unchanged(**checkpoints.unchanged.add(iter(partial(file.read, BLOCK_BYTES), b"")).model_dump())


def _fetch(keeping: Keeping) -> tuple[Manifest, Path]:
    here, hub = keeping.checkpoints, find_hub() if KEEPING_VARIABLE in os.environ else None
    manifests = hub.manifests(keeping.run) if hub else here.manifests()
    if not (manifest := next((each for each in manifests if each.position.step == keeping.resume_from), None)):
        raise RdzvError("The checkpoint of this start is gone. Call rdzv.last_checkpoint before keeping new ones.")
    waiting = Waiting(quiet_seconds=2, remind_seconds=30)

    def download(file: File, target: Path) -> None:
        if here.unchanged.has(file):
            shutil.copyfile(here.unchanged.path(file), target)
        elif hub:
            hub.download(keeping.run, manifest, target, partial(waiting.because, f"Fetching {manifest.kept}."))
        else:
            raise Damaged(f"a file of {manifest.kept} is missing")

    def fill(unfinished: Path) -> None:
        for name, file in manifest.unchanged.items():
            if not (target := unfinished / name).exists():
                download_verified(file, unfinished, lone_name(file), download)
                target.parent.mkdir(parents=True, exist_ok=True)
                rename(unfinished / lone_name(file), target)

    def is_whole(entry: Path) -> bool:
        """The script may have written to its copy."""
        with suppress(OSError):
            if all(sha256_of(entry / name) == file.sha256 for name, file in manifest.unchanged.items()):
                return True
        shutil.rmtree(entry, ignore_errors=True)
        return False

    content = digest({name: file.sha256 for name, file in manifest.unchanged.items()}, 16)
    entry = cache_entry(f"kept/{digest(keeping.run)}/{content}", fill, is_valid=is_whole, label=manifest.kept)
    for older in set(entry.parent.glob("*/")) - {entry}:
        shutil.rmtree(older, ignore_errors=True)
    return manifest, entry / manifest.kept
