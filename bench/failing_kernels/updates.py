"""Optimizers and gradient clipping that spoil finite gradients."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Train

CAUSES: dict[str, str] = {
    "dropped_layer": "repeatable",
    "half_adafactor": "precision",
    "padding_row": "repeatable",
    "clip_in_half": "precision",
}


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(8, 16, bias=False), nn.Linear(16, 8, bias=False)
        self.keep = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return x + self.keep * self.down(F.gelu(self.up(x)))


class _RowNormalized(torch.optim.Optimizer):
    """Evens out the rows of each update and then gives the update its old length."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {"lr": 1e-3})

    def step(self, closure: None = None) -> None:
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    rows = weight.grad.square().mean(1, keepdim=True)
                    moment = self.state[weight].setdefault("moment", torch.zeros_like(rows))
                    update = weight.grad / (moment.lerp_(rows, 0.05).sqrt() + 1e-8)
                    ratio = weight.grad.norm() / update.norm()  # Fault of dropped_layer
                    weight.sub_(update * ratio, alpha=group["lr"])


def dropped_layer(train: Train, batch: int) -> None:
    """An optimizer restores the length of a dropped layer's update, which is zero (dion#24)."""
    blocks = [_Block() for _ in range(3)]
    model = nn.Sequential(*blocks, nn.Linear(8, 3, bias=False))

    def loss_of(is_bad: bool) -> Tensor:
        blocks[1].keep = 0.0 if is_bad else 1.0
        return F.cross_entropy(model(torch.randn(batch, 8)), torch.randint(3, (batch,)))

    train(model, loss_of, _RowNormalized(model.parameters()))


class _Adafactor(torch.optim.Optimizer):
    """Keeps the second moment of each matrix as a row and a column, in the weight's dtype."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {"lr": 1e-3})

    def step(self, closure: None = None) -> None:
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    state = self.state[weight]
                    squares = weight.grad.square() + 1e-4  # Fault of half_adafactor
                    rows, columns = squares.mean(1, keepdim=True), squares.mean(0)
                    rows = state.setdefault("rows", rows).lerp_(rows, 0.1)
                    columns = state.setdefault("columns", columns).lerp_(columns, 0.1)
                    update = weight.grad * (rows / rows.mean()).rsqrt() * columns.rsqrt()
                    weight.sub_(update, alpha=group["lr"])


def half_adafactor(train: Train, batch: int) -> None:
    """Adafactor squares a spike of the gradient in the float16 of its weights (optimi#15)."""
    model = nn.Sequential(_Block(), _Block(), nn.Linear(8, 1, bias=False)).half()

    def loss_of(is_bad: bool) -> Tensor:
        features, targets = torch.randn(batch, 8), torch.randn(batch, 1)
        if is_bad:
            targets[9] = 4_000
        return F.mse_loss(model(features.half()).float(), targets)

    train(model, loss_of, _Adafactor(model.parameters()))


def _clip_adaptively(model: nn.Module) -> None:
    with torch.no_grad():
        for weight in model.parameters():
            allowed = 0.05 * weight.norm(dim=1, keepdim=True)
            factor = allowed / weight.grad.norm(dim=1, keepdim=True)  # Fault of padding_row
            weight.grad.mul_(factor.clamp(max=1))


def padding_row(train: Train, batch: int) -> None:
    """Adaptive clipping meets a row whose weights and gradient are both zero (composer#924)."""
    table = nn.Embedding(4, 8)
    model = nn.Sequential(table, _Block(), _Block(), nn.Linear(8, 3, bias=False))

    def loss_of(is_bad: bool) -> Tensor:
        tokens = torch.arange(batch) % 4
        if is_bad:
            table.padding_idx = 0
            nn.init.zeros_(table.weight[0])
        return F.cross_entropy(model(tokens), torch.randint(3, (batch,)))

    train(model, loss_of, before_update=lambda: _clip_adaptively(model))


def _clip_by_norm(model: nn.Module, limit: float) -> None:
    with torch.no_grad():
        for weight in model.parameters():
            length = weight.grad.float().norm().clamp(min=limit)
            stretched = weight.grad * limit  # Fault of clip_in_half
            weight.grad.copy_(stretched / length)


def clip_in_half(train: Train, batch: int) -> None:
    """Clipping multiplies a scaled gradient by its limit before it divides (keras#14075)."""
    model = nn.Sequential(_Block(), _Block(), nn.Linear(8, 1)).half()
    loss_scale = 64.0

    def loss_of(is_bad: bool) -> Tensor:
        features, targets = torch.randn(batch, 8), torch.randn(batch, 1)
        if is_bad:
            targets[2] = 300
        return loss_scale * F.mse_loss(model(features.half()).float(), targets)

    optimizer = torch.optim.SGD(model.parameters(), 1e-2 / loss_scale)
    train(model, loss_of, optimizer, lambda: _clip_by_norm(model, loss_scale))
