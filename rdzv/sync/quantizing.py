"""Numbers as 4 or 8 bits each, with a scale for each block of them. All of it happens on the host."""

import torch
from torch.nn import functional

BLOCK = 64  # numbers that share a scale
_SCALE_BYTES = 4


def quantized_bytes(count: int, bits: int) -> int:
    return _blocks(count) * (_SCALE_BYTES + BLOCK * bits // 8)


def quantize(values: torch.Tensor, bits: int) -> torch.Tensor:
    """A vector of fp32 as bytes: the scales, and then the codes. Each number goes to the nearest level."""
    blocks = (functional.pad(values, (0, missing)) if (missing := -len(values) % BLOCK) else values).view(-1, BLOCK)
    top = _top_level(bits)
    scales = blocks.abs().amax(1, keepdim=True).div_(top).clamp_min_(torch.finfo(torch.float32).tiny)
    codes = (blocks / scales).add_(top + 0.5).view(-1).int().byte()  # `int` rounds down, and faster than `byte` would
    if bits == 4:
        low, high = codes.view(2, len(codes) // 2)
        codes = low | high << 4
    return torch.cat([scales.view(-1).view(torch.uint8), codes])


def dequantize(data: torch.Tensor, count: int, bits: int) -> torch.Tensor:
    """Every CPU gets the same bits from the same bytes."""
    scales, codes = data.tensor_split([_blocks(count) * _SCALE_BYTES])
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4])
    levels = codes.float().sub_(_top_level(bits)).view(-1, BLOCK)
    return levels.mul_(scales.clone().view(torch.float32).unsqueeze(1)).view(-1)[:count]  # a clone is aligned


def _blocks(count: int) -> int:
    return -(-count // BLOCK)


def _top_level(bits: int) -> int:
    return (1 << bits - 1) - 1
