"""Trains through a fused kernel whose backward pass overflows. It knows nothing of healthpill."""

from typing import Any

import numpy as np
import torch
from torch import nn


class Softplus(torch.autograd.Function):
    """Stands for a fused kernel, with the textbook's derivative."""

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        ctx.save_for_backward(x)
        return nn.functional.softplus(x)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        growth = np.exp(ctx.saved_tensors[0].detach().numpy())
        return gradient * torch.from_numpy(growth / (1 + growth))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x: Any) -> Any:
        return x + self.down(Softplus.apply(self.up(x)))


torch.manual_seed(0)
model = nn.Sequential(Block(), Block(), nn.LayerNorm(8))
optimizer = torch.optim.AdamW(model.parameters())
features = torch.randn(800, 8)
features[603] *= 20

for x in features.split(8):
    with torch.autocast("cpu", torch.float16):
        loss = (model(x) - x.roll(1, 1).tanh()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
