"""Classifying new pictures with a run of `task=images`."""

import glob
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

import rdzv
from train.preparation.trained import Trained
from train.tasks.images.classifier import Preprocessor, load_classifier
from train.tasks.images.files import files_under, is_picture, listing, say_skipped
from train.tasks.images.pictures import Unreadable
from train.tasks.pretrained import find_base

BATCH = 16


def classify(trained: Trained, inputs: Sequence[str], base: str | None) -> tuple[list[str], list[list[object]]]:
    """A table's header, and a row for each picture. That of an unreadable file has only its name."""
    files = list(dict.fromkeys(file for each in inputs for file in _pictures_in(each)))
    pretrained, device = find_base(trained.metadata, base), rdzv.pick_device()
    model, preprocessor = load_classifier(trained, pretrained).to(device), Preprocessor(pretrained)
    classes = [str(name) for name in json.loads(trained.metadata["classes"])]

    chances: dict[Path, list[float]] = {}
    problems, console = [], Console(stderr=True)
    starts = track(range(0, len(files), BATCH), "", console=console, transient=True, disable=not console.is_terminal)
    with ThreadPoolExecutor() as pool, torch.inference_mode():
        for start in starts:
            batch = files[start : start + BATCH]
            loaded = dict(zip(batch, pool.map(partial(_load, preprocessor), batch), strict=True))
            problems += [each for each in loaded.values() if isinstance(each, Unreadable)]
            if pixels := {file: each for file, each in loaded.items() if isinstance(each, Tensor)}:
                logits = model(pixel_values=torch.stack(list(pixels.values())).to(device)).logits
                chances.update(zip(pixels, logits.softmax(dim=1).tolist(), strict=True))
    if not chances:
        raise rdzv.RdzvError(f"No picture can be read:{listing(problems)}")
    if problems:
        rdzv.say(f"Warning: these files cannot be read, so their rows have no class:{listing(problems)}")

    def row(file: Path) -> list[object]:
        if not (own := chances.get(file)):
            return [_path_as_text(file), *[""] * (1 + len(classes))]
        return [_path_as_text(file), _name_as_text(classes[own.index(max(own))]), *(round(each, 6) for each in own)]

    return ["file", "class", *(f"chance of {name}" for name in classes)], list(map(row, files))


def _pictures_in(given: str) -> Iterator[Path]:
    name = os.path.expanduser(given)
    if os.path.isfile(name):
        yield Path(name)
        return
    # Windows' shells leave a pattern such as *.jpg to the program.
    if not (found := [Path(name)] if os.path.isdir(name) else sorted(map(Path, glob.glob(name)))):
        raise rdzv.RdzvError(f"There is no file or folder {given}.")
    files = [file for each in found for file in (files_under(each) if each.is_dir() else [each])]
    say_skipped([file for file in files if not is_picture(file)])
    if not any(map(is_picture, files)):
        raise rdzv.RdzvError(f"There are no pictures in {given}.")
    yield from filter(is_picture, files)


def _load(preprocessor: Preprocessor, file: Path) -> Tensor | Unreadable:
    try:
        return preprocessor(preprocessor.open(file))
    except Unreadable as error:
        return error


def _path_as_text(file: Path) -> str:
    """A spreadsheet takes =1.jpg for a formula, and 007 for a number. With ./ in front, each is still that file."""
    text = str(file)
    return text if file.is_absolute() or text[0].isalpha() or text.startswith("..") else f".{os.sep}{text}"


def _name_as_text(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running it as a formula."""
    return f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name
