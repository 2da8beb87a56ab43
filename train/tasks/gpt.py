"""A GPT over bytes, written for one device."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.query_key_value(self.attention_norm(x))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        return torch.add(x, self.dropout(self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(x))))))


class Embeddings(nn.Module):
    """A GPT's two embeddings as one layer."""

    def __init__(self, embedding: nn.Embedding, positions: nn.Embedding) -> None:
        super().__init__()
        self.embedding = embedding
        self.positions = positions

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.add(self.embedding(tokens), self.positions.weight[: tokens.shape[1]])


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, context: int, dropout: float) -> None:
        super().__init__()
        self.context = context
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                # Layers that add to the residual stream start smaller, so that its size does not grow with depth.
                nn.init.normal_(parameter, std=0.02 / (2 * layers) ** 0.5 if "_out" in name else 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.positions.weight[: tokens.shape[1]]
        logits: Tensor = self.head(self.norm(self.blocks(x)))
        return logits

    def layers(self) -> list[nn.Module]:
        """`forward` as a chain."""
        return [Embeddings(self.embedding, self.positions), *self.blocks, nn.Sequential(self.norm, self.head)]

    @torch.no_grad()
    def generate(self, prompt: bytes, length: int, temperature: float = 0.8) -> bytes:
        tokens = torch.tensor([list(prompt)], device=self.head.weight.device)
        for _ in range(length):
            logits = self(tokens[:, -self.context :])[:, -1]
            tokens = torch.cat([tokens, torch.multinomial((logits / temperature).softmax(-1), 1)], dim=1)
        return bytes(tokens[0].tolist())
