"""Computing in this worker's precision, with frozen weights that stay in the type they were published in.

So every node holds the same tensors, whatever its GPU, and none holds a wider copy of the whole model.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from train.config import Precision

NARROW = (torch.bfloat16, torch.float16)
COMPUTE_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def compute_in(precision: Precision, model: nn.Module) -> None:
    """In bf16 or fp16, the model must then run under autocast."""
    autocasts = precision in COMPUTE_TYPES
    dtype = COMPUTE_TYPES.get(precision, torch.float32)
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):  # LoRA would copy each input to fp32, and autocast back again
            vars(module)["cast_input_dtype_enabled"] = not autocasts
        stored = {each.dtype for each in module.parameters(recurse=False)}
        if hasattr(module, "compute_dtype"):
            _prepare_4bit_layer(module, dtype)
        elif precision == "fp64" or stored.isdisjoint(NARROW) or (precision == "bf16" and stored == {dtype}):
            continue
        elif isinstance(module, nn.Embedding):
            module.register_forward_hook(_widen_output)
        elif not (autocasts and isinstance(module, nn.Linear)):
            _convert_during_forward(module, torch.float32)


def _prepare_4bit_layer(layer: Any, dtype: torch.dtype) -> None:
    layer.compute_dtype, layer.compute_type_is_set = dtype, True
    # On some CPUs, an evaluation would repack the weights for a kernel that has no backward pass.
    layer.support_avx512bf16_for_cpu = False
    _convert_during_forward(layer, dtype)  # or the layer would convert its bias for good


def _widen_output(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    return output.float()


def _convert_during_forward(module: nn.Module, dtype: torch.dtype) -> None:
    module.register_forward_pre_hook(partial(_hide_parameters, dtype))
    module.register_forward_hook(_uncover_parameters, always_call=True)


def _hide_parameters(dtype: torch.dtype, module: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Python finds an ordinary attribute before a parameter of that name."""
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.is_floating_point():
            vars(module)[name] = parameter.to(dtype)


def _uncover_parameters(module: nn.Module, *_: Any) -> None:
    for name, _parameter in module.named_parameters(recurse=False):
        vars(module).pop(name, None)
