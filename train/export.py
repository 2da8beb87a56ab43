"""Write a fine-tuned model as a folder that transformers or peft loads, with no code of this project.

python train/export.py RUN my-model
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from safetensors import SafetensorError

import rdzv
from train.preparation.trained import Trained, add_run_options, find_trained
from train.tasks.chat.export import export_chat
from train.tasks.images.export import export_images
from train.tasks.pretrained import Pretrained, find_base


class Exporter(Protocol):
    def __call__(self, trained: Trained, base: Pretrained, folder: Path, *, merge: bool) -> str:
        """Fills `folder`, which is empty and is moved afterwards. Gives the call that loads it from FOLDER."""


EXPORTERS: dict[str, Exporter] = {"chat": export_chat, "images": export_images}  # by the metadata's "task"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", help="a run's name, or a file from `rdzv export`")
    parser.add_argument("folder", type=Path, help="one that is empty, or does not exist yet")
    parser.add_argument("--merge", action="store_true", help="a whole model, in place of a LoRA adapter")
    add_run_options(parser)
    arguments = parser.parse_args()

    folder = arguments.folder.expanduser()
    try:
        _require_empty(folder)
        trained = find_trained(arguments.run, arguments)
        exporter = _exporter_for(trained)
        base = find_base(trained.metadata, arguments.base)
        with _filling(folder) as unfinished:
            loader = exporter(trained, base, unfinished, merge=arguments.merge)
    except (OSError, SafetensorError) as error:
        raise rdzv.RdzvError(f"Cannot write {folder}: {error}. Make room, or choose another folder.") from error
    print(f"Wrote {folder}. Load it with:\n{loader.replace('FOLDER', repr(folder.as_posix()))}")


def _exporter_for(trained: Trained) -> Exporter:
    if exporter := EXPORTERS.get(trained.metadata.get("task", "")):
        return exporter
    tasks = " or ".join(f"task={name}" for name in sorted(EXPORTERS))
    if trained.name.endswith(".safetensors"):
        fix = "The file is its export already: safetensors.torch.load_file reads it."
    else:
        fix = f"For its weights as one file, run: rdzv export {trained.name} weights.safetensors"
    raise rdzv.RdzvError(f"{trained.name} is not from a run of {tasks}, so transformers cannot load it. {fix}")


def _require_empty(folder: Path) -> None:
    """Hidden files, such as .git and .DS_Store, stay where they are."""
    if folder.exists() and (not folder.is_dir() or any(not each.name.startswith(".") for each in folder.iterdir())):
        raise rdzv.RdzvError(f"{folder} exists, and is not an empty folder. Choose another name, or remove it first.")


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Gives another folder on the same disk, whose files appear in `folder` only once all are written."""
    holder = folder if folder.exists() else folder.parent
    holder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=holder, ignore_cleanup_errors=True) as scratch:
        (unfinished := Path(scratch, "model")).mkdir()
        yield unfinished
        _require_empty(folder)
        if not folder.exists():
            unfinished.rename(folder)
            return
        # It may be a mount point or the working folder, which cannot be replaced. Nothing loads without its config.
        for file in sorted(unfinished.iterdir(), key=lambda file: file.name in ("config.json", "adapter_config.json")):
            file.rename(folder / file.name)


if __name__ == "__main__":
    rdzv.explain_errors()
    main()
