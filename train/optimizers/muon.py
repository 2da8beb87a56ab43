"""`optimizer=muon`: torch's Muon for the hidden layers' matrices, and AdamW for the rest."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from train.optimizers.groups import Group
from train.optimizers.with_adamw import WithAdamW

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Muon(WithAdamW):
    label, switch = "muon", "use_muon"

    def __init__(
        self,
        parameters: Iterable[Any],
        model: nn.Module,
        lr: float = 0.002,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError("momentum must be at least 0, and below 1.")
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "betas": betas, "eps": eps}
        super().__init__(parameters, hidden_matrices(model), defaults)
        if any(each.dim() < 2 for group in self.param_groups if group[self.switch] for each in group["params"]):
            raise ValueError("a group with use_muon has a bias or another vector. Muon takes only matrices.")

    def _step_other(self, group: Group) -> None:
        matrices = {each: each.detach().flatten(1) for each in group["params"] if each.grad is not None}
        if not matrices:
            return
        # With this scaling, the updates are as large as AdamW's, so one learning rate serves both.
        options = {key: group[key] for key in ("lr", "weight_decay", "momentum")}
        muon = torch.optim.Muon(matrices.values(), adjust_lr_fn="match_rms_adamw", **options)
        for parameter, matrix in matrices.items():
            matrix.grad, muon.state[matrix] = parameter.grad.flatten(1), self.state[parameter]
        muon.step()
        for parameter, matrix in matrices.items():
            if matrix.data_ptr() != parameter.data_ptr():  # a channels-last kernel cannot be viewed as a matrix
                parameter.copy_(matrix.view(parameter.shape))


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Matrices and convolutions' kernels, but not embeddings, nor the last matrix, which is taken to be the head."""
    matrices, embeddings = [], set()
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            embeddings.update(own)
        else:
            matrices += [
                each for each in own if each.dim() == 2 or (each.dim() > 2 and isinstance(module, CONVOLUTIONS))
            ]
    return {each for each in set(matrices) - set(matrices[-1:]) - embeddings if not each.is_complex()}
