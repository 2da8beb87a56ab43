"""Loading the pretrained model and its tokenizer, and adding LoRA."""

from importlib.util import find_spec
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field

import rdzv
from train.tasks.chat.template import ChatTemplate
from train.tasks.pretrained import Pretrained


class Tuning(BaseModel, frozen=True):
    """What is done to the pretrained model. It is stored with a run's weights."""

    lora_rank: Annotated[int, Field(gt=0)] | None
    lora_alpha: Annotated[int, Field(gt=0)]
    quantize: Literal["4bit"] | None


def load_config(base: Pretrained) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    with base.loading():
        config = AutoConfig.from_pretrained(base.folder, trust_remote_code=False)
    # transformers also has a causal class for BERT, but its attention still sees ahead.
    sees_ahead = config.is_encoder_decoder or any("MaskedLM" in name for name in config.architectures or [])
    if sees_ahead or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise rdzv.RdzvError(
            f"{base.source} is a model of the type {config.model_type}, and task=chat needs a causal language model, "
            "such as Qwen/Qwen2.5-1.5B-Instruct."
        )
    return config


def load_template(base: Pretrained) -> ChatTemplate:
    from transformers import AutoTokenizer

    with base.loading():
        tokenizer = AutoTokenizer.from_pretrained(base.folder, trust_remote_code=False)
    if not tokenizer("a", add_special_tokens=False).input_ids:  # with no files, transformers makes an empty one
        raise rdzv.RdzvError(f"{base.source} has no tokenizer. Save one into it, with `tokenizer.save_pretrained`.")
    return ChatTemplate(tokenizer)


def load_model(base: Pretrained, tuning: Tuning, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Each tensor goes from the file to the device, in `dtype` or else in the type that it has."""
    from transformers import AutoModelForCausalLM

    is_quantized = getattr(load_config(base), "quantization_config", None) is not None
    if is_quantized and tuning.lora_rank is None:
        raise rdzv.RdzvError(f"{base.source} is quantized, so only LoRA can train it. Leave task.lora_rank=null out.")
    options = {"quantization_config": _4bit_config()} if tuning.quantize and not is_quantized else {}
    with base.loading():
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            base.folder,
            dtype=dtype or "auto",
            device_map={"": device},
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise rdzv.RdzvError(
            f"{base.source} has no weights for {missing[0]}, so it is not a whole causal language model. "
            "Choose another task.model."
        )
    return model


def add_lora(model: Any, tuning: Tuning) -> Any:
    """The adapter's weights are fp32, whatever the model's are."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    config = LoraConfig(
        r=tuning.lora_rank or 0,
        lora_alpha=tuning.lora_alpha,
        target_modules="all-linear",
        # Mamba's kernel reads this layer's weight itself, and would pass an adapter by.
        exclude_modules=["out_proj"] if any("Mixer" in type(module).__name__ for module in model.modules()) else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    return get_peft_model(model, config)


def _4bit_config() -> Any:
    from transformers import BitsAndBytesConfig

    if not find_spec("bitsandbytes"):
        raise rdzv.RdzvError(
            "A 4-bit model needs bitsandbytes: pip install bitsandbytes. On a Mac it takes macOS 14 or later."
        )
    # Double quantization takes a mean, which GPUs round differently. The nodes would not hold the same weights.
    return BitsAndBytesConfig(  # type: ignore[no-untyped-call]
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=False
    )
