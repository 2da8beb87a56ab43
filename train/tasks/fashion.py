"""A small CNN on Fashion-MNIST (Zalando Research, MIT licence). The 10,000 test images are the validation set."""

import gzip
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

import rdzv
from train.targets import require_count, require_fraction

URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
DEBIAN_FOLDER = "usr/share/datasets/fashion-mnist"
SHA256 = {  # of the unpacked files, as the two sources compress them differently
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
MEAN, STD = 72.9, 90.0


class Fashion:
    def __init__(self, channels: int, hidden: int, dropout: float, batch_norm: bool, flip: bool) -> None:
        require_count("task.channels", channels)
        require_count("task.hidden", hidden)
        require_fraction("task.dropout", dropout)
        self.channels = channels
        self.hidden = hidden
        self.dropout = dropout
        self.batch_norm = batch_norm
        self.flip = flip

    def build_model(self) -> nn.Module:
        def block(inputs: int, outputs: int) -> list[nn.Module]:
            norm = nn.BatchNorm2d(outputs) if self.batch_norm else nn.Identity()
            return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), norm, nn.ReLU()]

        model = nn.Sequential(
            *block(1, self.channels),
            *block(self.channels, 2 * self.channels),
            nn.Flatten(),
            nn.Dropout(self.dropout),
            nn.Linear(2 * self.channels * 7 * 7, self.hidden),
            nn.ReLU(),
            nn.Linear(self.hidden, 10),
        )
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]

    def build_data(self) -> tuple["Images", "Images"]:
        return Images("train", self.flip), Images("t10k", flip=False)

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        images, labels = batch
        logits = model(images)
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        return functional.cross_entropy(logits, labels), {"accuracy": accuracy}

    def data_fingerprint(self) -> str:
        return "Fashion-MNIST"  # each file is checked against its hash


class Images(Dataset[tuple[Tensor, int]]):
    def __init__(self, split: str, flip: bool) -> None:
        self.images = _read(f"{split}-images-idx3-ubyte", header_bytes=16).reshape(-1, 1, 28, 28)
        self.labels = _read(f"{split}-labels-idx1-ubyte", header_bytes=8)
        self.flip = flip

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index]
        if self.flip and np.random.random() < 0.5:
            image = image[:, :, ::-1]
        return torch.from_numpy((image.astype(np.float32) - MEAN) / STD), int(self.labels[index])


def _read(name: str, header_bytes: int) -> npt.NDArray[np.uint8]:
    sources = partial(_from_debian, name), partial(_from_github, name)
    return np.fromfile(
        rdzv.cached(f"fashion-mnist/{name}", *sources, sha256=SHA256[name]), np.uint8, offset=header_bytes
    )


def _from_debian(name: str) -> bytes:
    installed = Path("/", DEBIAN_FOLDER)
    folder = installed if installed.is_dir() else rdzv.debian_package("dataset-fashion-mnist") / DEBIAN_FOLDER
    return _unzip((folder / f"{name}.gz").read_bytes())


def _from_github(name: str) -> bytes:
    return _unzip(rdzv.download(f"{URL}/{name}.gz"))


def _unzip(packed: bytes) -> bytes:
    try:
        return gzip.decompress(packed)
    except (OSError, EOFError, zlib.error) as error:
        raise rdzv.RdzvError(f"What arrived is not a whole gzip file: {error}") from error
