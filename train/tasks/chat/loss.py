"""The loss on the answers' tokens. With a large vocabulary, all of a batch's logits would outweigh the model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from train.tasks.chat.samples import Batch

LOGITS_AT_ONCE = 1 << 25


class AnswerLoss:
    """Computes logits only where a target follows, and a chunk at a time.

    Chunks need the output layer to be applied here. So a probe checks that this gives the model's own logits. A model
    that does more to them, such as scaling, computes them itself, in one piece.
    """

    def __init__(self, model: Any) -> None:
        self._cap: float | None = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
        self.is_chunked = type(model.get_output_embeddings()) is nn.Linear and self._matches_own_logits(model)

    def __call__(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean loss, and the share of targets that were the model's first choice."""
        head = model.get_output_embeddings()
        is_chunked = self.is_chunked and type(head.weight) is nn.Parameter  # a shard is whole only inside the model
        selected = []

        def select(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            selected.append(arguments[0].flatten(0, 1)[batch.positions])
            return selected[0][None, :0] if is_chunked else selected[0][None]

        with head.register_forward_pre_hook(select):
            logits = model(input_ids=batch.tokens, use_cache=False).logits[0]
        sums = self._in_chunks(selected[0], head, batch.targets) if is_chunked else _sums(logits, batch.targets)
        loss, accuracy = sums / len(batch.targets)
        return loss, accuracy.detach()

    def _in_chunks(self, hidden: Tensor, head: nn.Linear, targets: Tensor) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        weight, bias = head.weight.to(dtype), None if head.bias is None else head.bias.to(dtype)

        def chunk_sums(hidden: Tensor, targets: Tensor) -> Tensor:
            return _sums(self._capped(functional.linear(hidden, weight, bias)), targets)

        size = max(1, LOGITS_AT_ONCE // len(weight))
        *earlier, last = zip(hidden.split(size), targets.split(size), strict=True)
        sums = [checkpoint(chunk_sums, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in earlier]
        return torch.stack([*sums, chunk_sums(*last)]).sum(0)  # the backward pass starts with the last, so it is kept

    def _capped(self, logits: Tensor) -> Tensor:
        return torch.tanh(logits / self._cap) * self._cap if self._cap else logits

    @torch.no_grad()
    def _matches_own_logits(self, model: Any) -> bool:
        head = model.get_output_embeddings()
        probe = torch.linspace(-100, 100, head.out_features, device=head.weight.device)[None, None]
        with head.register_forward_hook(lambda *_: probe.clone()):
            logits = model(input_ids=probe.new_zeros(1, 1, dtype=torch.long), use_cache=False).logits
        return logits.shape == probe.shape and torch.allclose(logits.float(), self._capped(probe))


def _sums(logits: Tensor, targets: Tensor) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = functional.cross_entropy(wide, targets, reduction="sum")
    return torch.stack([loss, (logits.argmax(dim=1) == targets).sum().to(loss.dtype)])
