"""The task's settings, its loss and its hooks. conf/task/images.yaml says what each setting means."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

import rdzv
from train.targets import require, require_fraction
from train.tasks.images.classifier import Preprocessor, build_classifier, is_in_head
from train.tasks.images.confusion import Confusion
from train.tasks.images.dataset import Pictures
from train.tasks.images.files import MOST_NAMED
from train.tasks.images.folder import ImageFolder
from train.tasks.pretrained import find_pretrained, require_installed


class Images:
    def __init__(
        self,
        model: str,
        path: str,
        validation_fraction: float,
        crop: float,
        flip: bool,
        freeze_backbone: bool,
        backbone_lr_factor: float,
        update_batch_norm: bool,
        lr: float,
    ) -> None:
        require_fraction("task.validation_fraction", validation_fraction)
        require(validation_fraction < 1, "task.validation_fraction", validation_fraction, "it must be below 1")
        require_fraction("task.crop", crop)
        require(crop > 0, "task.crop", crop, "it must be above 0. For no cropping, write 1")
        is_factor = isinstance(backbone_lr_factor, int | float) and backbone_lr_factor > 0
        rule = "it must be a number above 0. To train only the head, write task.freeze_backbone=true"
        require(is_factor, "task.backbone_lr_factor", backbone_lr_factor, rule)
        switches = {"flip": flip, "freeze_backbone": freeze_backbone, "update_batch_norm": update_batch_norm}
        for key, value in switches.items():
            require(isinstance(value, bool), f"task.{key}", value, "it must be true or false")
        require(isinstance(lr, int | float), "optimizer.lr", lr, "it must be a number")
        self.crop = crop
        self.flip = flip
        self.freeze_backbone = freeze_backbone
        self.backbone_lr = lr * backbone_lr_factor
        self.update_batch_norm = update_batch_norm

        require_installed("transformers")
        self.folder = ImageFolder.read(Path(str(path)).expanduser(), validation_fraction)
        classes = self.folder.classes
        rdzv.say(f"Found {self.folder}: {', '.join(classes[:MOST_NAMED])}{', ...' if classes[MOST_NAMED:] else '.'}")
        self.base = find_pretrained(model)
        self.preprocessor = Preprocessor(self.base)

    def build_model(self) -> nn.Module:
        model: nn.Module = build_classifier(self.base, self.folder.classes)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(is_in_head(name) or not self.freeze_backbone)
        return model

    def build_data(self) -> tuple[Pictures, Pictures | None]:
        training = Pictures(self.folder.training, self.preprocessor, crop=self.crop, flip=self.flip)
        return training, Pictures(self.folder.validation, self.preprocessor) if self.folder.validation else None

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, dict[str, Any]]:
        pixels, labels = batch
        if model.training:
            for module in model.modules():
                if isinstance(module, _BatchNorm):
                    module.train(self.update_batch_norm and len(labels) > 1)  # one picture has no statistics
        logits = model(pixel_values=pixels).logits
        predictions = logits.argmax(dim=1)
        metrics: dict[str, Any] = {"accuracy": (predictions == labels).float().mean()}
        if not model.training:
            metrics |= {"labels": rdzv.PerSample(labels), "predictions": rdzv.PerSample(predictions)}
        return functional.cross_entropy(logits, labels), metrics

    def summarize(self, per_sample: Mapping[str, Tensor]) -> dict[str, Any]:
        confusion = Confusion(self.folder.classes, per_sample["labels"].tolist(), per_sample["predictions"].tolist())
        return {
            "val/balanced_accuracy": confusion.balanced_accuracy(),
            "val/classes": confusion.table(),
            "val/confusion_matrix": confusion.picture(),
        }

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """The head is new, and needs a far higher rate than the pretrained layers can bear."""
        trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
        head = {"params": [each for name, each in trained if is_in_head(name)]}
        backbone = {"params": [each for name, each in trained if not is_in_head(name)], "lr": self.backbone_lr}
        return [head] if self.freeze_backbone else [head, backbone]

    def data_fingerprint(self) -> str:
        return self.folder.fingerprint()

    def fixed_settings(self) -> dict[str, str]:
        return self.base.fixed_settings() | {"preprocessing": str(self.preprocessor)}

    def weights_metadata(self) -> dict[str, str]:
        return {"task": "images", "classes": json.dumps(self.folder.classes), **self.base.metadata()}
