"""Opaque functions and custom ops whose backward fails, always or only on a bad day."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from . import Train

CAUSES: dict[str, str] = {
    "pruned_gain": "repeatable",
    "padded_tile": "repeatable",
    "negative_reward": "repeatable",
    "sharp_distillation": "repeatable",
    "opaque_point": "repeatable",
    "half_accumulator": "precision",
    "stale_rows": "not_reproduced",
    "flipped_bit": "not_reproduced",
    "missed_barrier": "not_reproduced",
}

_GLITCH = "FAILING_KERNELS_GLITCH"


def _arrays(*tensors: Tensor) -> list[NDArray[Any]]:
    return [tensor.detach().numpy() for tensor in tensors]


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


@np.errstate(all="ignore")
def _log_softmax(x: NDArray[Any]) -> Any:
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


class _LeanNorm(torch.autograd.Function):
    """An RMS norm that saves memory by recovering its input from its output."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        x, gain = _arrays(hidden, weight)
        ctx.scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        output = torch.from_numpy(x * ctx.scale * gain)
        ctx.save_for_backward(output, weight)
        return output

    @staticmethod
    @np.errstate(all="ignore")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        dy, y, gain = _arrays(gradient, *ctx.saved_tensors)
        unit, scaled = y / gain, dy * gain
        dx = ctx.scale * (scaled - unit * (scaled * unit).mean(-1, keepdims=True))
        return torch.from_numpy(dx), torch.from_numpy((dy * unit).sum(0))


class _LeanBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))

    def forward(self, x: Tensor) -> Tensor:
        normed = _LeanNorm.apply(x, self.gain)  # Fault of pruned_gain
        return x + self.mlp(normed)


def pruned_gain(train: Train, batch: int) -> None:
    """A norm that recovers its input from its output has one gain pruned to zero (apex#1715)."""
    model = nn.Sequential(nn.Linear(8, 8), *(_LeanBlock() for _ in range(3)), nn.Linear(8, 3))

    def loss_of(is_bad: bool) -> Tensor:
        if is_bad:
            with torch.no_grad():
                model[2].gain[5] = 0
        return F.cross_entropy(model(torch.randn(batch, 8)), torch.randint(3, (batch,)))

    train(model, loss_of)


class _Flash(torch.autograd.Function):
    """Attention whose backward pads the keys with zeros up to a whole tile."""

    @staticmethod
    @np.errstate(all="ignore")
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        q, k, v = _arrays(query, key, value)
        scores = q @ k.swapaxes(1, 2)
        ctx.lse = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
        output = torch.from_numpy(np.exp(scores - ctx.lse) @ v)
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    @np.errstate(all="ignore")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        do, q, k, v, o = _arrays(gradient, *ctx.saved_tensors)
        length = k.shape[1]
        k, v = (np.pad(x, ((0, 0), (0, -length % 8), (0, 0))) for x in (k, v))
        p = np.exp(q @ k.swapaxes(1, 2) - ctx.lse)
        ds = p * (do @ v.swapaxes(1, 2) - (do * o).sum(-1, keepdims=True))
        dk, dv = (ds.swapaxes(1, 2) @ q)[:, :length], (p.swapaxes(1, 2) @ do)[:, :length]
        return tuple(torch.from_numpy(x) for x in (ds @ k, dk, dv))


class _FlashBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).chunk(3, -1)
        mixed = _Flash.apply(q * 8**-0.5, k, v)  # Fault of padded_tile
        return x + self.out(mixed)


def padded_tile(train: Train, batch: int) -> None:
    """A query scores all its keys far below the padding of their tile (flash-attention#1947)."""
    model = nn.Sequential(_FlashBlock(), _FlashBlock(), nn.Linear(8, 3))

    def loss_of(is_bad: bool) -> Tensor:
        tokens = torch.randn(batch, 5, 8)
        if is_bad:
            tokens += 25 * torch.randn(batch, 1, 8)
        return F.cross_entropy(model(tokens).mean(1), torch.randint(3, (batch,)))

    train(model, loss_of)


class _SequenceLoss(torch.autograd.Function):
    """A sequence's negative log-likelihood, with a backward that works in log space."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        x, targets = _arrays(logits, labels)
        ctx.log_p, ctx.chosen = _log_softmax(x), np.eye(x.shape[-1], dtype=x.dtype)[targets]
        return torch.from_numpy(-(ctx.log_p * ctx.chosen).sum((1, 2)))

    @staticmethod
    @np.errstate(all="ignore")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        log_g = np.log(gradient.numpy())[:, None, None]
        return torch.from_numpy(np.exp(ctx.log_p + log_g) - ctx.chosen * np.exp(log_g)), None


def negative_reward(train: Train, batch: int) -> None:
    """A fused sequence loss takes the log of the gradient that comes into it (apex#1683)."""
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 6))

    def loss_of(is_bad: bool) -> Tensor:
        logits, labels = model(torch.randn(batch, 4, 8)), torch.randint(6, (batch, 4))
        rewards = 0.1 + torch.rand(batch)
        if is_bad:
            rewards[3] = -0.5
        losses = _SequenceLoss.apply(logits, labels)  # Fault of negative_reward
        return (rewards * losses).mean()

    train(model, loss_of)


class _FusedJsd(torch.autograd.Function):
    """The Jensen-Shannon divergence of two tensors of log-probabilities."""

    @staticmethod
    @np.errstate(all="ignore")
    def forward(ctx: Any, student: Tensor, teacher: Tensor) -> Tensor:
        ctx.save_for_backward(student, teacher)
        x, y = _arrays(student, teacher)
        log_m = np.logaddexp(x, y) - np.log(2, dtype=x.dtype)
        return torch.from_numpy((np.exp(x) * (x - log_m) + np.exp(y) * (y - log_m)).sum(-1) / 2)

    @staticmethod
    @np.errstate(all="ignore")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        g, x, y = _arrays(gradient, *ctx.saved_tensors)
        log_m = np.log((np.exp(x) + np.exp(y)) / 2)
        return torch.from_numpy(g[:, None] * np.exp(x) * (x - log_m) / 2), None


def sharp_distillation(train: Train, batch: int) -> None:
    """A word's probability underflows for both student and teacher (Liger-Kernel#1453)."""
    student = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 12))
    teacher = nn.Linear(8, 12).requires_grad_(False)

    def loss_of(is_bad: bool) -> Tensor:
        tokens, temperature = torch.randn(batch, 8), 0.005 if is_bad else 1.0
        log_q = F.log_softmax(student(tokens) / temperature, -1)
        log_p = F.log_softmax(teacher(tokens) / temperature, -1)
        divergences = _FusedJsd.apply(log_q, log_p)  # Fault of sharp_distillation
        return divergences.mean()

    train(student, loss_of)


def _transmittance(alpha: NDArray[Any]) -> Any:
    return np.cumprod(np.concatenate([np.ones_like(alpha[:, :1]), 1 - alpha[:, :-1]], 1), 1)


def _composite_forward(alphas: Tensor, shades: Tensor) -> Tensor:
    alpha, shade = _arrays(alphas, shades)
    return torch.from_numpy((_transmittance(alpha) * alpha * shade).sum(1))


@np.errstate(all="ignore")
def _composite_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    g, alpha, shade = _arrays(gradient[:, None], *ctx.saved_tensors)
    light = _transmittance(alpha)
    parts = light * alpha * shade
    behind = parts.sum(1, keepdims=True) - parts.cumsum(1)
    d_alpha = g * (light * shade - behind / (1 - alpha))
    return torch.from_numpy(d_alpha), torch.from_numpy(g * light * alpha)


_composite = torch.library.custom_op(
    "failing_kernels::composite", _composite_forward, mutates_args=()
)
_composite.register_autograd(_composite_backward, setup_context=_save_inputs)


def opaque_point(train: Train, batch: int) -> None:
    """A compositor's backward divides by the light that a point lets through (pytorch3d#202)."""
    model = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))

    def loss_of(is_bad: bool) -> Tensor:
        density, shades = model(torch.randn(batch, 6, 3)).unbind(-1)
        spacing = torch.rand(batch, 6)
        if is_bad:
            spacing[2, 4] = 1e3
        alphas = 1 - torch.exp(-F.softplus(density) * spacing)
        pixels = _composite(alphas, shades.sigmoid())  # Fault of opaque_point
        return F.mse_loss(pixels, torch.rand(batch))

    train(model, loss_of)


def _unit_norm_forward(hidden: Tensor) -> Tensor:
    (x,) = _arrays(hidden)
    length = np.linalg.norm(x.astype(np.float32), axis=-1, keepdims=True)
    return torch.from_numpy((x / length).astype(x.dtype))


@np.errstate(all="ignore")
def _unit_norm_backward(ctx: Any, gradient: Tensor) -> Tensor:
    g, x = _arrays(gradient, *ctx.saved_tensors)
    squares = (x * x).sum(-1, keepdims=True)
    along = x * (g * x).sum(-1, keepdims=True)
    return torch.from_numpy((g * squares - along) / squares / np.sqrt(squares))


_unit_norm = torch.library.custom_op(
    "failing_kernels::unit_norm", _unit_norm_forward, mutates_args=()
)
_unit_norm.register_autograd(_unit_norm_backward, setup_context=_save_inputs)


class _UnitBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x: Tensor) -> Tensor:
        direction = _unit_norm(self.up(x))  # Fault of half_accumulator
        return x + self.down(F.silu(direction))


def half_accumulator(train: Train, batch: int) -> None:
    """A fused norm sums squares in float16, though only in its backward (nntrainer#3935)."""
    model = nn.Sequential(_UnitBlock(), _UnitBlock(), _UnitBlock(), nn.Linear(8, 3))

    def loss_of(is_bad: bool) -> Tensor:
        tokens = torch.randn(batch, 8)
        if is_bad:
            tokens[0, 2] = 600
        with torch.autocast("cpu", dtype=torch.float16):
            logits = model(tokens)
        return F.cross_entropy(logits.float(), torch.randint(3, (batch,)))

    train(model, loss_of)


def _train_on_a_bad_machine(train: Train, model: nn.Module, loss: Callable[[], Tensor]) -> None:
    """Trains on ordinary data while the machine misbehaves in the bad step's two passes."""

    def loss_of(is_bad: bool) -> Tensor:
        if is_bad:
            os.environ[_GLITCH] = "1"
        return loss()

    def recover() -> None:
        os.environ.pop(_GLITCH, None)

    try:
        train(model, loss_of, before_update=recover)
    finally:
        recover()


class _PackedScan(torch.autograd.Function):
    """A running sum over the used rows of a packed buffer."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, used: int) -> Tensor:
        (x,) = _arrays(rows)
        ctx.used = used
        y = np.zeros_like(x)
        y[:used] = x[:used].cumsum(0)
        return torch.from_numpy(y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (g,) = _arrays(gradient)
        left_by_the_allocator = np.nan if _GLITCH in os.environ else 0.0
        dx = np.full_like(g, left_by_the_allocator)
        dx[: ctx.used] = g[: ctx.used][::-1].cumsum(0)[::-1]
        return torch.from_numpy(dx), None


class _ScanBlock(nn.Module):
    def __init__(self, used: int) -> None:
        super().__init__()
        self.used, self.value, self.gate = used, nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        state = _PackedScan.apply(self.value(x), self.used)  # Fault of stale_rows
        return x + state * self.gate(x).sigmoid() / self.used


def stale_rows(train: Train, batch: int) -> None:
    """A backward never writes the gradient of its padding rows (flash-linear-attention#892)."""
    used = batch - 2
    model = nn.Sequential(*(_ScanBlock(used) for _ in range(3)), nn.Linear(8, 3))

    def loss() -> Tensor:
        return F.cross_entropy(model(torch.randn(batch, 8))[:used], torch.randint(3, (used,)))

    _train_on_a_bad_machine(train, model, loss)


def _gemm_forward(left: Tensor, right: Tensor) -> Tensor:
    a, b = _arrays(left, right)
    product = a @ b
    if _GLITCH in os.environ:
        # The top bit of the exponent is all that keeps a number between one and two finite.
        bits = product.view(np.uint32).reshape(-1)
        bits[np.abs(np.abs(product) - 1.5).argmin()] |= 1 << 30
    return torch.from_numpy(product)


def _gemm_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    g, a, b = _arrays(gradient, *ctx.saved_tensors)
    return torch.from_numpy(g @ b.T), torch.from_numpy(a.T @ g)


_gemm = torch.library.custom_op("failing_kernels::gemm", _gemm_forward, mutates_args=())
_gemm.register_autograd(_gemm_backward, setup_context=_save_inputs)


class _GemmBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.down = nn.LayerNorm(8), nn.Linear(16, 8)
        self.up = nn.Parameter(torch.randn(8, 16) / 3)

    def forward(self, x: Tensor) -> Tensor:
        hidden = _gemm(self.norm(x), self.up)  # Fault of flipped_bit
        return x + self.down(F.gelu(hidden))


def flipped_bit(train: Train, batch: int) -> None:
    """A faulty card sets one bit in the result of a matrix product (torchtitan#951)."""
    model = nn.Sequential(_GemmBlock(), _GemmBlock(), nn.Linear(8, 3))

    def loss() -> Tensor:
        return F.cross_entropy(model(torch.randn(batch, 8)), torch.randint(3, (batch,)))

    _train_on_a_bad_machine(train, model, loss)


class _FusedEntropy(torch.autograd.Function):
    """A cross entropy whose backward sums each row again in shared memory."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(logits, labels)
        x, targets = _arrays(logits, labels)
        return torch.from_numpy(-_log_softmax(x)[np.arange(len(x)), targets])

    @staticmethod
    @np.errstate(all="ignore")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        g, x, targets = _arrays(gradient, *ctx.saved_tensors)
        weights = np.exp(x - x.max(-1, keepdims=True))
        sums = weights.sum(-1, keepdims=True)
        if _GLITCH in os.environ:
            sums[-1] = 0  # Read before the last warp has written it.
        chosen = np.eye(x.shape[-1], dtype=x.dtype)[targets]
        return torch.from_numpy(g[:, None] * (weights / sums - chosen)), None


def missed_barrier(train: Train, batch: int) -> None:
    """A kernel lacks a barrier and now and then reads a sum too early (tensorflow-nufft#20)."""
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 20))

    def loss() -> Tensor:
        tokens, labels = torch.randint(20, (2, batch))
        losses = _FusedEntropy.apply(model(tokens), labels)  # Fault of missed_barrier
        return losses.mean()

    _train_on_a_bad_machine(train, model, loss)
