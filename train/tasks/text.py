"""A byte-level language model on any text file or folder."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset

import rdzv
from train.targets import require, require_count, require_fraction
from train.tasks.corpus import default_corpus, read_corpus
from train.tasks.gpt import GPT

SIZES = {  # layers, width, heads
    "tiny": (2, 96, 3),  # 0.3M parameters
    "small": (4, 256, 4),  # 3M
    "medium": (6, 384, 6),  # 11M
    "large": (10, 640, 10),  # 50M
}
VALIDATION_FRACTION = 0.05
MOST_VALIDATION_BYTES = 200_000


class Text:
    def __init__(
        self, path: str | None, encoding: str | None, size: str, context: int, dropout: float, sample_bytes: int
    ) -> None:
        require(str(size) in SIZES, "task.size", size, f"choose from {', '.join(SIZES)}")
        require_count("task.context", context)
        require_fraction("task.dropout", dropout)
        require_count("task.sample_bytes", sample_bytes, least=0)
        self.text = default_corpus() if path is None else read_corpus(Path(str(path)).expanduser(), encoding)
        self.size = size
        self.context = context
        self.dropout = dropout
        self.sample_bytes = sample_bytes

    def build_model(self) -> nn.Module:
        return GPT(*SIZES[self.size], self.context, self.dropout)

    def build_data(self) -> tuple["Windows", "Windows"]:
        window = self.context + 1
        if len(self.text) < 2 * window:
            raise rdzv.RdzvError(
                f"The text has {len(self.text)} bytes, and task.context={self.context} needs at least {2 * window}. "
                "Give it more text, or a shorter context."
            )
        held_out = max(window, min(int(len(self.text) * VALIDATION_FRACTION), MOST_VALIDATION_BYTES))
        return Windows(self.text[:-held_out], self.context), Windows(self.text[-held_out:], self.context)

    def loss(self, model: nn.Module, batch: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        loss = functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        return loss, {"bits_per_byte": loss / math.log(2)}

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        matrices = [each for each in model.parameters() if each.dim() >= 2]
        gains_and_biases = [each for each in model.parameters() if each.dim() < 2]
        return [{"params": matrices}, {"params": gains_and_biases, "weight_decay": 0.0}]

    def pipeline_layers(self, model: GPT) -> list[nn.Module]:
        return model.layers()

    def tensor_plan(self, model: GPT) -> dict[str, Any]:
        """Attention itself is left whole, so the number of workers need not divide that of the heads."""
        from torch.distributed.tensor import Replicate  # slow to import
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

        return {
            "blocks.*.query_key_value": ColwiseParallel(output_layouts=Replicate()),
            "blocks.*.attention_out": RowwiseParallel(input_layouts=Replicate()),
            "blocks.*.mlp_in": ColwiseParallel(use_local_output=False),
            "blocks.*.mlp_out": RowwiseParallel(),
        }

    def data_fingerprint(self) -> str:
        return f"{len(self.text)} bytes ({hashlib.sha256(self.text).hexdigest()[:12]})"

    def report(self, model: GPT) -> dict[str, str]:
        if not self.sample_bytes:
            return {}
        return {"samples": model.generate(b"\n", self.sample_bytes)[1:].decode(errors="replace")}


class Windows(Dataset[Tensor]):
    """Back-to-back stretches of the text, each with one more byte as its last target."""

    def __init__(self, text: bytes, context: int) -> None:
        self.bytes = np.frombuffer(text, np.uint8)
        self.context = context

    def __len__(self) -> int:
        return (len(self.bytes) - 1) // self.context

    def __getitem__(self, index: int) -> Tensor:
        start = index * self.context
        return torch.from_numpy(self.bytes[start : start + self.context + 1].astype(np.int64))
