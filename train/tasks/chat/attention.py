"""Attention on a GPU without FlashAttention, such as an RTX 20, or any GPU where torch was built without it.

transformers leaves grouped keys and values to torch. Its memory-efficient kernel cannot take them, so torch would fall
back to one that stores every attention matrix in fp32.
"""

from typing import Any

import torch
from torch import Tensor, nn

from train.hardware.devices import Hardware


def lacks_flash_attention(hardware: Hardware) -> bool:
    if hardware.device.type != "cuda":
        return False
    is_recent = torch.cuda.get_device_capability(hardware.device) >= (8, 0)
    return not (
        is_recent and hardware.precision in ("bf16", "fp16") and torch.backends.cuda.is_flash_attention_available()
    )


def repeat_grouped_heads() -> None:
    """From now on, for every model in this process. The result stays the same."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward, use_gqa_in_sdpa

    def attend(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *rest: Any, **options: Any
    ) -> Any:
        if use_gqa_in_sdpa(attention_mask, key, value):  # else transformers repeats them itself
            groups = getattr(module, "num_key_value_groups", 1)
            key, value = repeat_kv(key, groups), repeat_kv(value, groups)
        return sdpa_attention_forward(module, query, key, value, attention_mask, *rest, **options)

    AttentionInterface.register("sdpa", attend)
