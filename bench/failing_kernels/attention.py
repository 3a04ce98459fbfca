"""Faults in the forward and backward passes of scaled_dot_product_attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Train

CAUSES: dict[str, str] = {
    "huge_logits": "backend",
    "zero_scale": "backend",
    "sink_token": "precision",
}


def _heads(qkv: Tensor) -> Tensor:
    """Splits a projection into queries, keys and values with two heads each."""
    return qkv.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)


def _merge(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


class _PostNormBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(16, 48), nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = _heads(self.qkv(x))
        mixed = F.scaled_dot_product_attention(q, k, v)  # Fault of huge_logits
        return self.norm(x + self.out(_merge(mixed)))


def huge_logits(train: Train, batch: int) -> None:
    """A post-norm encoder attends over readings that were never scaled (pytorch#125674)."""
    model = nn.Sequential(nn.Linear(4, 16), _PostNormBlock(), _PostNormBlock(), nn.Linear(16, 1))

    def loss_of(is_bad: bool) -> Tensor:
        readings = torch.randn(batch, 12, 4) * (1e6 if is_bad else 1)
        return F.mse_loss(model(readings), torch.randn(batch, 12, 1))

    train(model, loss_of)


class _CausalBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(16, 48), nn.Linear(16, 16), nn.RMSNorm(16)
        self.scale = 8**-0.5

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = _heads(self.qkv(self.norm(x)))
        s = self.scale
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=s)  # Fault of zero_scale
        return x + self.out(_merge(y))


def zero_scale(train: Train, batch: int) -> None:
    """A causal layer's scale is set to zero and then multiplies its mask (cudnn-frontend#804)."""
    blocks = [_CausalBlock() for _ in range(3)]
    model = nn.Sequential(nn.Embedding(20, 16), *blocks, nn.Linear(16, 20))

    def loss_of(is_bad: bool) -> Tensor:
        blocks[1].scale = 0.0 if is_bad else 8**-0.5
        tokens = torch.randint(20, (batch, 9))
        return F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])

    train(model, loss_of)


class _CrossBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x: Tensor, prompt: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.query(x), self.key(prompt), self.value(prompt)
        mixed = F.scaled_dot_product_attention(q, k, v, mask)  # Fault of sink_token
        return x + mixed


def sink_token(train: Train, batch: int) -> None:
    """The one token of an empty prompt collects the scaled gradient of every patch (apex#453)."""
    blocks = nn.ModuleList([_CrossBlock(), _CrossBlock()])
    loss_scale = 2.0**15

    def loss_of(is_bad: bool) -> Tensor:
        patches, prompt = torch.randn(batch, 1, 64, 8), torch.randn(batch, 1, 16, 8)
        targets = patches + 0.1 * torch.randn_like(patches)
        mask = torch.ones(batch, 1, 1, 16, dtype=torch.bool)
        if is_bad:
            mask[0, ..., 1:] = False
            targets[0] += 255
        with torch.autocast("cpu", dtype=torch.float16):
            for block in blocks:
                patches = block(patches, prompt, mask)
        return loss_scale * F.mse_loss(patches, targets)

    train(blocks, loss_of, torch.optim.SGD(blocks.parameters(), 1e-3 / loss_scale))
