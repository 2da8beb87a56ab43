"""A folder for each class, as training and validation samples.

Order and split follow from the pictures' contents. File names, and how a system sorts and spells them, play no part.
"""

import hashlib
import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import rdzv
from train.tasks.images.files import checked_hashes, entries, files_under, is_picture, listing, say_skipped

TRAINING_NAMES = ["train", "training"]
VALIDATION_NAMES = ["val", "valid", "validation", "dev", "eval", "test", "testing"]  # the first that exists is taken
LAYOUT = "Give each class a folder, as in FOLDER/cats/1.jpg and FOLDER/dogs/2.jpg."


class Sample(NamedTuple):
    label: int
    content: str  # its hash
    path: Path


@dataclass(frozen=True)
class ImageFolder:
    classes: list[str]
    training: list[Sample]
    validation: list[Sample]

    @staticmethod
    def read(root: Path, validation_fraction: float) -> "ImageFolder":
        """`validation_fraction` of each class is held out, unless the folder has a validation part of its own."""
        if not root.is_dir():
            problem = "is a file, not a folder" if root.exists() else "does not exist on this machine"
            raise rdzv.RdzvError(f"task.path={root} {problem}. {LAYOUT} `rdzv share` takes a folder to the PCs.")
        folders = _find_parts(root)
        parts = [_by_class(folder) for folder in folders]
        classes = sorted(parts[0])
        if len(classes) < 2:
            found = f"only the class {classes[0]}" if classes else "no folder with pictures"
            raise rdzv.RdzvError(f"{folders[0]} has {found}, but a classifier needs two classes or more. {LAYOUT}")
        if unknown := sorted(parts[-1].keys() - set(classes)):
            raise rdzv.RdzvError(
                f"{parts[-1][unknown[0]][0]} is of the class {unknown[0]}, which has no training pictures. "
                "Give the folders of a class the same name in both parts."
            )

        files = [file for part in parts for files in part.values() for file in files]
        hashes = dict(zip(files, checked_hashes(files), strict=True))
        training, *given = (
            sorted(
                Sample(label, hashes[file], file) for label, name in enumerate(classes) for file in part.get(name, [])
            )
            for part in parts
        )
        training, validation = (training, given[0]) if given else _hold_out(training, validation_fraction)
        _warn_of_copies(training, validation)
        return ImageFolder(classes, training, validation)

    def fingerprint(self) -> str:
        contents = [self.classes, *([sample[:2] for sample in part] for part in (self.training, self.validation))]
        return f"{self} ({hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:12]})"

    def __str__(self) -> str:
        sizes = f"{len(self.training)} training and {len(self.validation)} validation pictures"
        return f"{sizes} of {len(self.classes)} classes"


def _find_parts(root: Path) -> list[Path]:
    """The folder that holds the training classes and, if there is one, the folder with the validation classes."""
    folders = {each.name.lower(): each for each in _folders_with_pictures(root)}
    if len(folders) == 1 and not _loose_pictures(root):
        (only,) = folders.values()
        if not _loose_pictures(only):  # one folder around everything, as a ZIP file often unpacks
            return _find_parts(only)
    training = next((folders[name] for name in TRAINING_NAMES if name in folders), None)
    others = [folders[name] for name in VALIDATION_NAMES if name in folders]
    if not training or not (others or len(folders) == 1):  # beside "bus" and "car", "train" is a class
        return [root]
    validation = next(([each] for each in others if _folders_with_pictures(each)), [])
    parts = [training, *validation]
    unused = [each.name for each in folders.values() if each not in parts]
    note = f" Not used: {', '.join(unused)}." if unused else ""
    rdzv.say(f"Training on {' and validating on '.join(map(str, parts))}.{note}")
    return parts


def _folders_with_pictures(folder: Path) -> list[Path]:
    return [each for each in entries(folder) if each.is_dir() and any(map(is_picture, files_under(each)))]


def _loose_pictures(folder: Path) -> list[Path]:
    return [each for each in entries(folder) if is_picture(each) and not each.is_dir()]


def _by_class(folder: Path) -> dict[str, list[Path]]:
    pictures: dict[str, list[Path]] = defaultdict(list)
    skipped, empty = [], []
    for entry in filter(Path.is_dir, entries(folder)):
        files = list(files_under(entry))
        skipped += [file for file in files if not is_picture(file)]
        if found := list(filter(is_picture, files)):
            pictures[_class_name(entry)] += found
        else:
            empty.append(entry)
    say_skipped(skipped)
    if empty:
        rdzv.say(f"Skipping folders without pictures:{listing(empty, most=3)}")
    if pictures and (loose := _loose_pictures(folder)):
        rdzv.say(f"Skipping pictures that are in no class's folder:{listing(loose, most=3)}")
    return dict(pictures)


def _class_name(folder: Path) -> str:
    """macOS may store an accent as a character of its own, and Linux allows bytes that are no text at all."""
    return unicodedata.normalize("NFC", folder.name.encode(errors="replace").decode())


def _hold_out(samples: list[Sample], fraction: float) -> tuple[list[Sample], list[Sample]]:
    """Each class keeps at least one picture for training. Copies of a file stay on one side."""
    by_label = defaultdict(set)
    for sample in samples:
        by_label[sample.label].add(sample.content)
    held = set()
    for label, contents in by_label.items():
        count = min(len(contents) - 1, max(1, round(fraction * len(contents)))) if fraction else 0
        held |= {(label, content) for content in sorted(contents)[:count]}
    return [each for each in samples if each[:2] not in held], [each for each in samples if each[:2] in held]


def _warn_of_copies(training: list[Sample], validation: list[Sample]) -> None:
    def warn(problem: str, pairs: Iterable[tuple[Sample, Sample]]) -> None:
        if lines := [f"{first.path} and {second.path}" for first, second in pairs]:
            rdzv.say(f"Warning: {problem}:{listing(lines, most=3)}")

    trained = {sample.content: sample for sample in training}
    copies = [(trained[each.content], each) for each in [*training, *validation] if each.content in trained]
    warn("the same picture is in two classes", (pair for pair in copies if pair[0].label != pair[1].label))
    leaked = ((trained[each.content], each) for each in validation if each.content in trained)
    warn("validation pictures are also trained on, which flatters the accuracy", leaked)
