"""Pictures as the model takes them. rdzv seeds `random` for each sample, so any node augments it alike."""

import math
import random
from collections.abc import Sequence

from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from train.tasks.images.classifier import Preprocessor
from train.tasks.images.folder import Sample


class Pictures(Dataset[tuple[Tensor, int]]):
    def __init__(
        self, samples: Sequence[Sample], preprocessor: Preprocessor, *, crop: float = 1, flip: bool = False
    ) -> None:
        self._samples = samples
        self._preprocessor = preprocessor
        self._crop = crop
        self._flip = flip

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        sample = self._samples[index]
        picture = self._preprocessor.open(sample.path)
        if self._crop < 1:
            picture = _random_part(picture, self._crop)
        if self._flip and random.random() < 0.5:
            picture = ImageOps.mirror(picture)
        return self._preprocessor(picture), sample.label


def _random_part(picture: Image.Image, least_area: float) -> Image.Image:
    scale = math.sqrt(random.uniform(least_area, 1))
    width, height = (math.ceil(scale * edge) for edge in picture.size)
    left, top = int(random.random() * (picture.width - width + 1)), int(random.random() * (picture.height - height + 1))
    return picture.crop((left, top, left + width, top + height))
