"""Results and gradients that do not fit in float16."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Train

CAUSES: dict[str, str] = {
    "bright_gram": "precision",
    "long_memory": "precision",
    "conv_gradient": "precision",
    "full_residual": "precision",
}


def _gram(features: Tensor) -> Tensor:
    rows = features.flatten(2)
    products = torch.bmm(rows, rows.transpose(1, 2))  # Fault of bright_gram
    return products / rows[0].numel()


def bright_gram(train: Train, batch: int) -> None:
    """A style loss sums over the pixels of a raw 12-bit image before it divides (apex#402)."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3))
    style = torch.eye(4).expand(batch, 4, 4)

    def loss_of(is_bad: bool) -> Tensor:
        images = torch.rand(batch, 3, 16, 16)
        if is_bad:
            images[-1] *= 4095
        with torch.autocast("cpu", dtype=torch.float16):
            return F.mse_loss(_gram(model(images)), style)

    train(model, loss_of)


class _LinearAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        q, k = F.elu(q) + 1, F.elu(k) + 1
        memory = torch.einsum("bld,ble->bde", k, v)  # Fault of long_memory
        return x + self.out(F.normalize(q, dim=-1) @ (memory / x.shape[1]))


def long_memory(train: Train, batch: int) -> None:
    """Linear attention sums over a long clip with a constant offset (fast-transformers#32)."""
    model = nn.Sequential(_LinearAttention(), _LinearAttention(), nn.Linear(8, 3))

    def loss_of(is_bad: bool) -> Tensor:
        frames = torch.randn(batch, 512, 8) + 25 if is_bad else torch.randn(batch, 8, 8)
        with torch.autocast("cpu", dtype=torch.float16):
            logits = model(frames)
        return F.cross_entropy(logits.float().mean(1), torch.randint(3, (batch,)))

    train(model, loss_of)


class _ConvBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        features = self.conv(x)  # Fault of conv_gradient
        return x + F.relu(features)


def conv_gradient(train: Train, batch: int) -> None:
    """A filter's scaled gradient adds up over overexposed images (maskrcnn-benchmark#1034)."""
    model = nn.Sequential(_ConvBlock(), _ConvBlock(), _ConvBlock())
    loss_scale = 2.0**13

    def loss_of(is_bad: bool) -> Tensor:
        clean = torch.rand(batch, 4, 6, 6)
        noisy = clean + 0.1 * torch.randn_like(clean) + (60 if is_bad else 0)
        with torch.autocast("cpu", dtype=torch.float16):
            restored = model(noisy)
        return loss_scale * F.l1_loss(restored, clean)

    train(model, loss_of, torch.optim.SGD(model.parameters(), 1e-3 / loss_scale))


class _ResidualBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x: Tensor) -> Tensor:
        update = self.down(F.relu(self.up(self.norm(x))))
        return x + update  # Fault of full_residual


def full_residual(train: Train, batch: int) -> None:
    """Each layer's massive activation fits float16, but their sum does not (transformers#12225)."""
    blocks = [_ResidualBlock() for _ in range(3)]
    model = nn.Sequential(*blocks, nn.LayerNorm(8), nn.Linear(8, 3)).half()
    with torch.no_grad():
        for block in blocks:
            block.down.bias[0] = 19_000

    def loss_of(is_bad: bool) -> Tensor:
        tokens = torch.randn(batch, 8)
        if is_bad:
            tokens[4, 0] = 12_000
        return F.cross_entropy(model(tokens.half()).float(), torch.randint(3, (batch,)))

    train(model, loss_of)
