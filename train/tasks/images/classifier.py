"""A pretrained model of transformers with a head for the user's classes, and that model's own preprocessing."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

import rdzv
from train.preparation.trained import Trained
from train.tasks.images.pictures import open_picture
from train.tasks.pretrained import Pretrained

EXAMPLES = "such as facebook/dinov2-small or microsoft/resnet-50"


class Preprocessor:
    """Resizes, crops and normalises a picture as in the model's pretraining."""

    def __init__(self, base: Pretrained) -> None:
        from transformers import AutoImageProcessor

        _read_config(base)  # for a model of another kind, its error is the clearer one
        if not any((base.folder / name).is_file() for name in ("preprocessor_config.json", "processor_config.json")):
            raise rdzv.RdzvError(
                f"{base.source} has no preprocessor_config.json, which says how to prepare a picture. "
                "Copy it from the model that this one was made from."
            )
        with base.loading():
            # Always Pillow, as a PC that has torchvision would else resize differently.
            self.processor: Any = AutoImageProcessor.from_pretrained(
                base.folder, backend="pil", trust_remote_code=False
            )
        wide, tall = (self(Image.new("RGB", size)).shape for size in [(96, 64), (64, 128)])
        if wide != tall:
            raise rdzv.RdzvError(f"{base.source} does not bring pictures to one size. Choose a model {EXAMPLES}.")
        self._edge = max(wide[-2:])

    def open(self, path: Path) -> Image.Image:
        """With enough pixels left for a random crop."""
        return open_picture(path, least_edge=2 * self._edge)

    def __call__(self, picture: Image.Image) -> Tensor:
        pixels: Tensor = self.processor(picture, return_tensors="pt")["pixel_values"][0]
        return pixels

    def __str__(self) -> str:
        """Equal for a model and for a copy that another version of transformers has saved."""
        settings = json.loads(self.processor.to_json_string())
        keys = "size", "crop_size", "crop_pct", "image_mean", "image_std"
        return json.dumps({key: settings[key] for key in keys if settings.get(key) is not None}, sort_keys=True)


def build_classifier(base: Pretrained, classes: Sequence[str]) -> Any:
    """In fp32. The head starts at zero, unless the model has one for exactly these classes."""
    from transformers import AutoModelForImageClassification

    config, labels = _read_config(base), dict(enumerate(classes))
    keeps_head = config.id2label == labels
    config.id2label, config.label2id = labels, {name: number for number, name in labels.items()}
    config.problem_type = "single_label_classification"
    with base.loading():
        model, loading = AutoModelForImageClassification.from_pretrained(
            base.folder,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_safetensors=True,
            trust_remote_code=False,
        )
    not_loaded = {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}
    if untrained := sorted(name for name in not_loaded if not is_in_head(name)):
        problem = f"{base.source} has no fitting weights for {len(untrained)} tensors, such as {untrained[0]}"
        if len(untrained) > len(model.state_dict()) / 2:
            raise rdzv.RdzvError(f"{problem}. Its config.json belongs to another model.")
        rdzv.say(f"Warning: {problem}. They start untrained.")
    if not keeps_head:
        # A random head would send noise into the pretrained layers during the first steps.
        for name, module in model.named_modules():
            if is_in_head(name) and isinstance(module, nn.Linear) and module.out_features == len(classes):
                for parameter in module.parameters():
                    nn.init.zeros_(parameter)
    return model


def load_classifier(trained: Trained, base: Pretrained) -> Any:
    """The model of a run, ready to predict."""
    try:
        model = build_classifier(base, [str(name) for name in json.loads(trained.metadata["classes"])])
        model.load_state_dict(load_file(trained.path))
    except (KeyError, ValueError, TypeError, RuntimeError) as error:
        raise rdzv.RdzvError(
            f"The weights of {trained.name} do not fit {base.source}: {' '.join(str(error).split())[:300]}\n"
            "Install the version of transformers that trained them."
        ) from error
    return model.eval()


def is_in_head(name: str) -> bool:
    """`name` is that of a parameter or a module. A few models have two heads, such as `cls_classifier`."""
    return "classifier" in name.partition(".")[0]


def _read_config(base: Pretrained) -> Any:
    from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, AutoConfig

    with base.loading():
        config = AutoConfig.from_pretrained(base.folder, trust_remote_code=False)
    if config.model_type == "timm_wrapper":
        raise rdzv.RdzvError(f"{base.source} is a model of timm. Choose one of transformers, {EXAMPLES}.")
    if type(config) not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise rdzv.RdzvError(
            f"{base.source} is a {config.model_type} model, with which transformers cannot classify pictures. "
            f"Choose one {EXAMPLES}."
        )
    return config
