"""A small pre-norm transformer's layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 32
HEADS = 2


class Embedding(nn.Module):
    def __init__(self, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(length, WIDTH)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))


class Attention(nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key_value = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        parts = (self.query(x), *self.key_value(context).chunk(2, -1))
        heads = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=self.is_causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


def feed_forward() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class Experts(nn.Module):
    """Draws one expert for each token. The router's prior leaves the last experts rarely used."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("prior", torch.tensor([0, 0, 0, -6.0, -7.5]))
        self.router = nn.Linear(WIDTH, len(self.prior), bias=False)
        self.experts = nn.ModuleList(feed_forward() for _ in self.prior)
        self.uses = [0] * len(self.prior)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        # Without the tanh, the router learns to outweigh its prior.
        gates = (self.router(tokens).tanh() + self.prior).softmax(-1)
        choices = gates.multinomial(1)[:, 0]
        result = torch.zeros_like(tokens)
        for index in choices.unique().tolist():
            (rows,) = torch.where(choices == index)
            output = self.experts[index](tokens[rows])
            result.index_add_(0, rows, gates[rows, index, None] * output)
            self.uses[index] += 1
        return result.view_as(x)


class Block(nn.Module):
    def __init__(self, is_causal: bool, has_memory: bool = False) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = Attention(is_causal)
        if has_memory:
            self.cross_norm = nn.LayerNorm(WIDTH)
            self.cross_attention = Attention(is_causal=False)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp = feed_forward()

    def forward(self, x: Tensor, memory: Tensor | None = None) -> Tensor:
        normed = self.attention_norm(x)
        x = x + self.attention(normed, normed)
        if memory is not None:
            x = x + self.cross_attention(self.cross_norm(x), memory)
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    """Gives `outputs` logits for each position."""

    def __init__(self, embedding: nn.Module, depth: int, outputs: int, is_causal: bool) -> None:
        super().__init__()
        self.embedding = embedding
        self.blocks = nn.Sequential(*(Block(is_causal) for _ in range(depth)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embedding(x))))


class EncoderDecoder(nn.Module):
    def __init__(self, vocabulary: int, length: int) -> None:
        super().__init__()
        self.embedding = Embedding(vocabulary, length)
        self.encoder = Block(is_causal=False)
        self.encoder_norm = nn.LayerNorm(WIDTH)
        self.decoder = Block(is_causal=True, has_memory=True)
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, source: Tensor, prefix: Tensor) -> Tensor:
        memory = self.encoder_norm(self.encoder(self.embedding(source)))
        return self.head(self.norm(self.decoder(self.embedding(prefix), memory)))
