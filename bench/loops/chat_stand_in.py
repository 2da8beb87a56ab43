"""`task=chat` with a sleep in place of a GPU. The adapter has its real shapes, and the data its real lengths."""

import os
import time
from typing import Any

import torch
from torch import Tensor, nn

from bench.loops.chat_meter import meter_updates
from bench.loops.sleeping import SleepingLayer
from train.tasks.chat import Chat
from train.tasks.chat.model import add_lora
from train.tasks.chat.samples import Batch

SHAPES = {  # width, width of the MLP, layers, heads, heads for keys and values
    "135M": (576, 1536, 30, 9, 3),
    "1.5B": (1536, 8960, 28, 12, 2),
}


class StandIn(Chat):
    def build_model(self) -> nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
        shape: dict[str, Any] = dict(zip(names, SHAPES[os.environ["MODEL_SHAPE"]], strict=True))
        with torch.device("meta"):
            layout = add_lora(LlamaForCausalLM(LlamaConfig(**shape)), self.tuning)
        adapter = nn.ParameterList(torch.zeros(each.shape) for each in layout.parameters() if each.requires_grad)
        self.gradients = [torch.randn_like(each) for each in adapter]
        meter_updates()
        return adapter

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """A quarter of the time goes to the forward pass. Then the gradients come out one by one, at set times."""
        seconds, started = batch.tokens.numel() / float(os.environ["TOKENS_A_SECOND"]), time.perf_counter()
        loss = torch.zeros(())
        for index, (weight, gradient) in enumerate(zip(model, self.gradients, strict=True)):
            due = started + seconds * (1 - 3 / 4 * index / len(model))
            loss = SleepingLayer.apply(loss, weight, gradient, due)  # type: ignore[no-untyped-call]
        return loss, {}

    def reloaded_weights(self, model: nn.Module) -> list[str]:
        return []
