"""`optimizer=adamw_sparse`: SparseAdam for the embeddings that have `sparse=True`, and AdamW for the rest."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from train.optimizers.groups import Group
from train.optimizers.with_adamw import WithAdamW


class SparseAdamW(WithAdamW):
    label, switch = "sparse", "sparse_gradients"  # rdzv keeps the gradients of such a group sparse

    def __init__(
        self,
        parameters: Iterable[Any],
        model: nn.Module,
        lr: float = 0.002,
        weight_decay: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if not (tables := {each.weight for each in sparse_embeddings(model)}):
            raise ValueError("the model has no embedding with sparse=True. Use optimizer=adamw.")
        super().__init__(parameters, tables, {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps})

    def _step_other(self, group: Group) -> None:
        adam = torch.optim.SparseAdam(group["params"], betas=group["betas"], eps=group["eps"])
        adam.param_groups[0]["lr"] = group["lr"]  # a schedule may give 0, which the constructor refuses
        adam.state = self.state
        adam.step()


def sparse_embeddings(model: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse]


def takes_sparse_gradients(optimizer: torch.optim.Optimizer) -> bool:
    is_marked = any(group.get(SparseAdamW.switch) for group in optimizer.param_groups)
    return is_marked or isinstance(optimizer, torch.optim.SparseAdam)
