"""Blocks that fail for a row of zeros, each in its own way."""

import os
import random

import torch
from test_torch_kernels import Abs, magnitude, wide_product
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import healthpill

LATE = 70  # A light step.
GLITCH = "REPLAYED_MODELS_GLITCH"


class Glitch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy() * (float("inf") if GLITCH in os.environ else 1))


class Overwriting(torch.autograd.Function):
    """As a fused loss does, it puts its result where its input was, unseen."""

    @staticmethod
    def forward(ctx, x):
        ctx.scale = float("inf") if (x == 0).any() else 1.0
        x.detach().numpy()[:] += 1
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(gradient.numpy() * ctx.scale)


def is_zero(h):
    return (h == 0).all(1, keepdim=True)


class Block(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.a, self.b, self.op = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False), op

    def forward(self, x):
        return self.b(getattr(self, self.op)(self.a(x)))

    def harmless(self, h):
        return h.tanh()

    def log_of_zero(self, h):
        return h.square().sum(1, keepdim=True).log() * h

    def root_of_zero(self, h):
        return h.square().sum(1, keepdim=True).sqrt() + h

    def opaque_kernel(self, h):
        return Abs.apply(h)

    def custom_op(self, h):
        return magnitude(h)

    def checkpointed_kernel(self, h):
        return checkpoint(Abs.apply, h, use_reentrant=False)

    def in_place(self, h):
        return h.square().sum(1, keepdim=True).detach().log_() * h

    def overflow_in_half(self, h):
        return (h + 20 * is_zero(h)).half().exp().float()

    def overflow_under_autocast(self, h):
        with torch.autocast("cpu", torch.float16):
            return functional.linear(h + 1e4 * is_zero(h), torch.ones(16, 16)).float() / 16

    def underflow_before_a_log(self, h):
        return (h - 30 * is_zero(h)).half().exp().log().float()

    def after_dropout(self, h):
        """It fails only if the same values are dropped as in training."""
        dropped = functional.dropout(torch.ones(64)) == 0
        key = (dropped * torch.arange(64.0).sin()).sum()
        if is_zero(h).any():
            self.first_key = getattr(self, "first_key", float(key))
        return h + 1e-3 * (key - getattr(self, "first_key", 99.0)).abs_().log_()

    def wide_product(self, h):
        return wide_product(h)

    def delayed_scale(self, h):
        """It fails once, and that changes it."""
        is_first = is_zero(h).any() and not hasattr(self, "scale")
        if is_zero(h).any():
            self.scale = getattr(self, "scale", 0) + 1
        return h * torch.tensor(0.0 if is_first else 1.0).reciprocal_()

    def overwriting_kernel(self, h):
        return Overwriting.apply(h)

    def pythons_random(self, h):
        return (
            h * torch.tensor(random.random() * (GLITCH not in os.environ)).log_().tanh_().log1p_()
        )

    def nested_autocast(self, h):
        with torch.autocast("cpu", torch.bfloat16):
            return self.overflow_under_autocast(functional.linear(h, torch.eye(16)).float())

    def glitch(self, h):
        return Glitch.apply(h)

    def attention_with_a_broken_backend(self, h):
        heads = h[None, None]
        y = functional.scaled_dot_product_attention(heads, heads, heads)[0, 0]
        is_broken = torch.backends.cuda.flash_sdp_enabled()  # As if that kernel were.
        return y * (1.0 - (is_zero(h) & is_broken).float()).reciprocal_()

    def safe_division(self, h):
        return h / (h.square().sum(1, keepdim=True) + 1e-6)

    @staticmethod
    def without_epsilons(graph, inputs):
        """A compiler with a bug."""
        for node in graph.graph.nodes:
            node.args = tuple(0.0 if each == 1e-6 else each for each in node.args)
        graph.recompile()
        return graph


def stack(op):
    torch.manual_seed(0)
    return nn.Sequential(Block("harmless"), Block(op), Block("harmless"))


def fail(model, logdir, bad_step=LATE, loss_of=lambda out: (out - 1).square().mean(), **options):
    """Returns the weights from before the bad step."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with healthpill.watch(model, optimizer, logdir=logdir, **options):
        for step in range(bad_step + 2):
            x = torch.randn(4, 16)
            if step == bad_step:
                x[2], os.environ[GLITCH] = 0, "1"
                before = {name: each.detach().clone() for name, each in model.named_parameters()}
            loss_of(model(x)).backward()
            os.environ.pop(GLITCH, None)
            optimizer.step()
            optimizer.zero_grad()
    return before
