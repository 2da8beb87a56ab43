"""Computing in this worker's precision, with frozen weights that stay in the type they were published in.

So every node holds the same tensors, whatever its GPU, and none holds a wider copy of the whole model.
"""

from typing import Any

import torch
from torch import Tensor, nn

from train.config import Precision

NARROW = {torch.bfloat16, torch.float16}
COMPUTE_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def compute_in(precision: Precision, model: nn.Module) -> None:
    """In bf16 or fp16, the model must then run under autocast."""
    if precision == "fp64":
        model.double()  # it is for checking results, where memory does not matter
    autocasts = precision in COMPUTE_TYPES
    dtype = COMPUTE_TYPES.get(precision, torch.float32)
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):  # LoRA would copy each input to fp32, and autocast back again
            vars(module)["cast_input_dtype_enabled"] = not autocasts
        # LoRA on a bare parameter, such as a mixture's experts, is added before the parameter's own module runs.
        held = module.parameters(recurse=hasattr(module, "parameter_name"))
        stored = {each.dtype for each in held} & NARROW
        if hasattr(module, "compute_dtype"):
            _prepare_4bit_layer(module, dtype)
        elif not stored or (precision == "bf16" and stored == {dtype}):
            continue
        elif isinstance(module, nn.Embedding):
            module.register_forward_hook(_widen_output)
        elif not (autocasts and isinstance(module, nn.Linear)):
            _ConvertDuringForward(module, torch.float32)


def _prepare_4bit_layer(layer: Any, dtype: torch.dtype) -> None:
    layer.compute_dtype, layer.compute_type_is_set = dtype, True
    # On some CPUs, an evaluation would repack the weights for a kernel that has no backward pass.
    layer.support_avx512bf16_for_cpu = False
    _ConvertDuringForward(layer, dtype)  # or the layer would convert its bias for good


def _widen_output(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    return output.float()


class _ConvertDuringForward:
    """Puts converted copies in the place of a module's frozen parameters, for as long as it runs."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._originals: list[tuple[nn.Module, str, nn.Parameter]] = []
        module.register_forward_pre_hook(self._convert)
        module.register_forward_hook(self._restore, always_call=True)

    def _convert(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        for owner in module.modules():  # some layers read their children's weights without calling them
            for name, each in list(owner.named_parameters(recurse=False)):
                if each.is_floating_point() and each.dtype != self._dtype and not each.requires_grad:
                    self._originals.append((owner, name, each))
                    setattr(owner, name, nn.Parameter(each.to(self._dtype), requires_grad=False))
        if isinstance(module, nn.Linear) and self._dtype == torch.float32 and inputs[0].dtype in NARROW:
            return inputs[0].float(), *inputs[1:]  # its caller has gone by the type of the stored weight
        return inputs

    def _restore(self, *_: Any) -> None:
        while self._originals:
            setattr(*self._originals.pop())
