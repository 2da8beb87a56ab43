"""Tiny pretrained classifiers with random weights, and pictures that they can learn to tell apart."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

COLOURS = {"blue": (30, 40, 200), "grün": (40, 200, 30), "red": (200, 30, 40)}


def save_model(folder, kind="resnet", seed=0):
    """The ResNet has a head with three other classes. The ViT has none, and has dropout."""
    import transformers

    torch.manual_seed(seed)
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
        model = transformers.ResNetForImageClassification(config)
        processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 8}, crop_pct=0.8)
    else:
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.ViTModel(
            transformers.ViTConfig(image_size=8, patch_size=4, hidden_dropout_prob=0.1, **sizes)
        )
        processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


def noisy(colour, seed):
    noise = np.random.RandomState(seed).randint(-30, 30, (16, 20 + seed % 5, 3))
    return Image.fromarray((noise + colour).astype(np.uint8))


def save_pictures(folder, count=10, first=0):
    for name, colour in COLOURS.items():
        Path(folder, name).mkdir(parents=True)
        for number in range(first, first + count):
            noisy(colour, number).save(Path(folder, name, f"{number}.png"))
    return Path(folder)
