"""`rdzv export`. A checkpoint keeps the weights in a file of their own, so this needs no torch."""

import shutil
from pathlib import Path

from rdzv.base.console import say
from rdzv.base.errors import RdzvError
from rdzv.base.files import replacing
from rdzv.base.paths import RunFolder
from rdzv.formats.checkpoint_dir import CheckpointDir
from rdzv.formats.manifest import MODEL_FILE, Manifest


def export(folder: RunFolder, target: Path) -> Manifest:
    if target.suffix != ".safetensors":
        raise RdzvError(f"The weights are written as safetensors, so name the file {target.stem}.safetensors.")
    manifest = CheckpointDir(folder.checkpoints, say).newest_whole()
    if manifest is None:
        runs = sorted({path.parts[-3] for path in folder.root.glob("runs/*/checkpoints/step-*")})
        hint = f"These runs have one: {', '.join(runs)}." if runs else "If the runs are elsewhere, pass --dir."
        raise RdzvError(f"Run {folder.name} has no checkpoint in {folder.root}. {hint}")
    try:
        with replacing(target) as scratch:
            shutil.copyfile(folder.checkpoints / manifest.name / MODEL_FILE, scratch)
    except OSError as error:
        raise RdzvError(f"Cannot write {target}: {error.strerror}.") from error
    return manifest
