"""A run's model again, from its weights and their metadata."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

import rdzv
from train.tasks.chat.model import Tuning, add_lora, load_model
from train.tasks.pretrained import Pretrained


def read_tuning(metadata: Mapping[str, str]) -> Tuning:
    try:
        return Tuning.model_validate_json(metadata.get("tuning", ""))
    except ValidationError as error:
        raise rdzv.RdzvError(
            "These weights do not say how task=chat trained them, or a newer version wrote them. Update this project."
        ) from error


def load_trained(base: Pretrained, tuning: Tuning, weights: Mapping[str, Tensor], device: torch.device) -> Any:
    model = load_model(base, tuning, device, None if tuning.lora_rank else torch.float32)
    return with_weights(model, tuning, weights)


def with_weights(model: Any, tuning: Tuning, weights: Mapping[str, Tensor]) -> Any:
    """Adds the adapter, if the run had one, and takes the weights that it trained."""
    if tuning.lora_rank:
        model = add_lora(model, tuning)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for name, parameter in trained.items():
        if name not in weights or weights[name].shape != parameter.shape:
            raise rdzv.RdzvError(
                f"The run's weights do not fit its model: {name} is missing, or has another shape. "
                "Install the versions of transformers and peft that trained it."
            )
    model.load_state_dict({name: weights[name].to(each.dtype) for name, each in trained.items()}, strict=False)
    return model.eval()
