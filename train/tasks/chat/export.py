"""A run as a folder that transformers or peft loads by itself."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from train.preparation.trained import Trained
from train.tasks.chat.answering import stop_tokens
from train.tasks.chat.model import Tuning, load_config, load_model, load_template
from train.tasks.chat.stored import read_tuning, with_weights
from train.tasks.pretrained import Pretrained, require_installed

CPU = torch.device("cpu")
# A QLoRA adapter was trained on the rounded weights, and answers as the run did only on those.
IN_4_BITS = ", quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4')"


def export_chat(trained: Trained, base: Pretrained, folder: Path, *, merge: bool) -> str:
    """Writes the adapter, or with `merge` or without LoRA the whole model. Gives the call that loads it."""
    require_installed("peft")
    tuning, template = read_tuning(trained.metadata), load_template(base)
    weights = load_file(trained.path)
    if tuning.lora_rank and not merge:
        _write_adapter(base, tuning, weights, folder)
        loader = f"peft.AutoPeftModelForCausalLM.from_pretrained(FOLDER{IN_4_BITS if tuning.quantize else ''})"
    else:
        model = _whole_model(base, tuning, weights)
        model.generation_config.eos_token_id = stop_tokens(model, template)
        model.save_pretrained(folder)
        loader = "transformers.AutoModelForCausalLM.from_pretrained(FOLDER)"
    template.tokenizer.save_pretrained(folder)
    return loader


def _write_adapter(base: Pretrained, tuning: Tuning, weights: Mapping[str, Tensor], folder: Path) -> None:
    """The base is only laid out, so this needs neither its memory nor bitsandbytes."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        layout = AutoModelForCausalLM.from_config(load_config(base), trust_remote_code=False)  # type: ignore[no-untyped-call]
    with warnings.catch_warnings(action="ignore"):  # that the meta device keeps no values
        model = with_weights(layout, tuning, weights)
    config = model.active_peft_config
    config.base_model_name_or_path, config.revision = base.name or str(base.folder), base.revision
    adapter = {name: weights[name].float() for name, each in model.named_parameters() if each.requires_grad}
    model.save_pretrained(folder, state_dict=adapter, save_embedding_layers=False)


def _whole_model(base: Pretrained, tuning: Tuning, weights: Mapping[str, Tensor]) -> Any:
    """In the type that the base was published in."""
    model = load_model(base, tuning, CPU)
    if getattr(model, "is_quantized", False):
        model = model.dequantize()  # the adapter was trained on these rounded weights, not on the published ones
    model = with_weights(model, tuning, weights)
    return model.merge_and_unload() if tuning.lora_rank else model
