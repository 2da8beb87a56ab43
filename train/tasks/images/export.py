"""A run of `task=images` as a model of transformers, with its class names and its preprocessing."""

from pathlib import Path

from train.preparation.trained import Trained
from train.tasks.images.classifier import Preprocessor, load_classifier
from train.tasks.pretrained import Pretrained, quiet_transformers


def export_images(trained: Trained, base: Pretrained, folder: Path, *, merge: bool) -> str:
    """The model is whole with or without `merge`."""
    with quiet_transformers():
        load_classifier(trained, base).save_pretrained(folder)
        Preprocessor(base).processor.save_pretrained(folder)
    return "transformers.AutoModelForImageClassification.from_pretrained(FOLDER)"
