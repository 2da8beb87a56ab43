"""The norm of a worker's own gradients, which shows whether they have overflowed."""

import torch

from rdzv.torch_private import flattened

CHEAP_TO_JOIN_ELEMENTS = 4096  # for each tensor; a CPU copies so many in the time that one more call takes


def own_norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    is_small = sum(map(torch.Tensor.numel, gradients)) < CHEAP_TO_JOIN_ELEMENTS * len(gradients)
    if is_small and all(each.is_cpu for each in gradients):
        norm: torch.Tensor = torch.linalg.vector_norm(flattened(gradients))
        return norm
    return torch.nn.utils.get_total_norm(gradients)
