"""Compiled blocks: some that a graph rewrite breaks, and some that fail eagerly too."""

import operator

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from . import Train

CAUSES: dict[str, str] = {
    "lowered_tanh": "compiler",
    "folded_divisor": "compiler",
    "steep_decay": "repeatable",
    "unscaled_scores": "precision",
}


def _tanh_from_exponentials(x: Tensor) -> Tensor:
    rising, falling = x.exp(), (-x).exp()
    return (rising - falling) / (rising + falling)


def _lower_tanh(module: fx.GraphModule, inputs: list[Tensor]) -> fx.GraphModule:
    """A backend for a target that has exp but no tanh."""
    for node in module.graph.find_nodes(op="call_function", target=torch.tanh):
        node.target = _tanh_from_exponentials
    module.recompile()
    return module


class _CappedBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.mT * 8**-0.5
        capped = 50 * torch.tanh(scores / 50)  # Fault of lowered_tanh
        return x + self.out(capped.softmax(-1) @ v)


def lowered_tanh(train: Train, batch: int) -> None:
    """A soft cap's tanh is lowered to a ratio of exponentials (vllm#56578)."""
    blocks = [_CappedBlock() for _ in range(2)]
    for block in blocks:
        block.compile(backend=_lower_tanh)
    model = nn.Sequential(nn.Linear(8, 8), *blocks, nn.Linear(8, 3))

    def loss_of(is_bad: bool) -> Tensor:
        tokens = torch.randn(batch, 6, 8) * (300 if is_bad else 1)
        return F.cross_entropy(model(tokens).mean(1), torch.randint(3, (batch,)))

    train(model, loss_of)


def _softmax_with_a_divisor(x: Tensor, divisor: float) -> Tensor:
    weights = ((x - x.amax(-1, keepdim=True)) / divisor).exp()
    return weights / weights.sum(-1, keepdim=True)


def _fold_divisor(module: fx.GraphModule, inputs: list[Tensor]) -> fx.GraphModule:
    """A backend that fuses a division into the softmax after it, whatever the divisor's sign."""
    for node in module.graph.find_nodes(op="call_function", target=torch.softmax):
        source = node.args[0]
        if source.target is operator.truediv:
            node.target, node.args = _softmax_with_a_divisor, source.args
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


class _CodebookBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.codes = nn.Linear(8, 8), nn.Parameter(torch.randn(6, 8))

    def forward(self, x: Tensor) -> Tensor:
        distances = (self.project(x)[:, None] - self.codes).square().sum(-1)
        weights = torch.softmax(distances / -2.0, -1)  # Fault of folded_divisor
        return x + weights @ self.codes


def folded_divisor(train: Train, batch: int) -> None:
    """A fused softmax subtracts the maximum before it divides by a negative (pytorch#105190)."""
    blocks = [torch.compile(_CodebookBlock(), backend=_fold_divisor) for _ in range(3)]
    model = nn.Sequential(nn.Linear(8, 8), *blocks, nn.Linear(8, 3))

    def loss_of(is_bad: bool) -> Tensor:
        features = torch.randn(batch, 8)
        if is_bad:
            features[7] *= 200
        return F.cross_entropy(model(features), torch.randint(3, (batch,)))

    train(model, loss_of)


class _DecayBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rate, self.value, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.RMSNorm(8)

    def forward(self, x: Tensor, intervals: Tensor) -> Tensor:
        normed = self.norm(x)
        decay = (F.softplus(self.rate(normed)) * intervals).cumsum(1)
        growth = torch.exp(decay)  # Fault of steep_decay
        return x + (self.value(normed) * growth).cumsum(1) / growth


def steep_decay(train: Train, batch: int) -> None:
    """A chunked scan factors its decay around a long gap in time (cudnn-frontend#1017)."""
    blocks, head = nn.ModuleList([_DecayBlock(), _DecayBlock()]), nn.Linear(8, 3)
    for block in blocks:
        block.compile(backend="aot_eager")

    def loss_of(is_bad: bool) -> Tensor:
        events, intervals = torch.randn(batch, 6, 8), torch.rand(batch, 6, 1)
        if is_bad:
            intervals[1, 3] = 300
        for block in blocks:
            events = block(events, intervals)
        return F.cross_entropy(head(events[:, -1]), torch.randint(3, (batch,)))

    train(nn.ModuleList([blocks, head]), loss_of)


class _NeoBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = torch.matmul(q, k.mT)  # Fault of unscaled_scores
        return x + self.out(scores.softmax(-1) @ v)


def unscaled_scores(train: Train, batch: int) -> None:
    """Compiled attention without a scale overflows under autocast (transformers#11076)."""
    blocks = [torch.compile(_NeoBlock(), backend="eager") for _ in range(2)]
    model = nn.Sequential(nn.Linear(8, 8), *blocks, nn.Linear(8, 3))

    def loss_of(is_bad: bool) -> Tensor:
        tokens = torch.randn(batch, 6, 8)
        if is_bad:
            tokens[:, 0] *= 800
        with torch.autocast("cpu", dtype=torch.float16):
            logits = model(tokens)
        return F.cross_entropy(logits.float().mean(1), torch.randint(3, (batch,)))

    train(model, loss_of)
