"""A backward pass that is given finite gradients and makes a bad one, and an update that does."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import healthpill

BAD_ROW = 2


def sign_by_division(gradient, x):
    """NumPy stands for a kernel: no mode sees its ops."""
    x = x.detach().numpy()
    with np.errstate(invalid="ignore"):
        return gradient.numpy() * x / np.abs(x)


class Abs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.abs(x.detach().numpy()))

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(sign_by_division(gradient, *ctx.saved_tensors))


class AbsIntoEmpty(Abs):
    """As a Triton kernel is called."""

    @staticmethod
    def backward(ctx, gradient):
        result = torch.empty_like(gradient)
        result.numpy()[:] = sign_by_division(gradient, *ctx.saved_tensors)
        return result


class AbsInPython(Abs):
    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * x / x.abs()


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.detach().numpy())

    @staticmethod
    def backward(ctx, gradient):
        return torch.from_numpy(2 * gradient.numpy())


@torch.library.custom_op("kernels::magnitude", mutates_args=())
def magnitude(x: torch.Tensor) -> torch.Tensor:
    return x.abs()


magnitude.register_autograd(
    lambda ctx, gradient: torch.from_numpy(sign_by_division(gradient, *ctx.saved_tensors)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def function(h):
    h = Abs.apply(h)
    return h.tanh()


def into_empty(h):
    h = AbsIntoEmpty.apply(h)
    return h.tanh()


def between_innocent_kernels(h):
    h = Double.apply(h)
    h = Abs.apply(h)
    return Double.apply(h)


def custom_op(h):
    h = magnitude(h)
    return h.tanh()


def in_python(h):
    return AbsInPython.apply(h).tanh()


def checkpointed(h):
    return checkpoint(function, h, use_reentrant=False)


def checkpointed_reentrantly(h):
    return checkpoint(function, h, use_reentrant=True)


def half_product(h):
    is_zero = (h == 0).all(1, keepdim=True)
    y = h.half() @ (torch.eye(16) * 1000).half()
    return y.float() * torch.where(is_zero, 1e5, 1e-3)


def half_attention(h):
    is_zero = (h == 0).all(1, keepdim=True)
    keys = (torch.eye(16)[None, None] * 1000).half()
    y = functional.scaled_dot_product_attention(h.half()[None, None], keys, keys, scale=1.0)
    return y[0, 0].float() * torch.where(is_zero, 1e4, 1e-3) - torch.where(is_zero, 625e3, 0)


def hidden_before_a_product(h):
    y = (h / h.abs().sum(1, keepdim=True)).half()
    return (y @ y.new_ones(16, 16).requires_grad_()).float().nan_to_num()


def wide_product(h):
    is_zero = (h == 0).all(1, keepdim=True)
    y = h @ (torch.eye(16) * 1e30)
    return y * torch.where(is_zero, 1e30, 1e-30)


class Block(nn.Module):
    def __init__(self, op=torch.tanh):
        super().__init__()
        self.a, self.b, self.op = nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False), op

    def forward(self, x):
        h = self.a(x)
        h = self.op(h)
        return self.b(h)


def origin_of(op, bad_step, files):
    torch.manual_seed(0)
    model = nn.Sequential(Block(), Block(op), Block())
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        for step in range(bad_step + 1):
            x = torch.randn(4, 16)
            x[BAD_ROW] *= step != bad_step
            (model(x) - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    origin = files.diagnose()["origin"]
    assert origin["step"] == bad_step
    assert origin["is_light"] == (bad_step > 64) or op is half_attention  # Its gradients spike.
    return origin


@pytest.mark.parametrize("bad_step", [3, 100])
@pytest.mark.parametrize(
    ("op", "name", "line"),
    [
        (function, "backward of Abs", "h = Abs.apply(h)"),
        (into_empty, "backward of AbsIntoEmpty", "h = AbsIntoEmpty.apply(h)"),
        (between_innocent_kernels, "backward of Abs", "h = Abs.apply(h)"),
        (custom_op, "backward of magnitude", "h = magnitude(h)"),
        (in_python, "div", "return gradient * x / x.abs()"),
        (checkpointed, "backward of Abs", "h = Abs.apply(h)"),
        (checkpointed_reentrantly, "backward of Abs", "h = Abs.apply(h)"),
        (half_product, "backward of matmul", "y = h.half() @"),
        (half_attention, "backward of scaled_dot_product_attention", "y = functional.scaled_dot"),
    ],
)
def test_the_guilty_kernel_is_named_with_its_forward_line(files, op, name, line, bad_step):
    origin = origin_of(op, bad_step, files)
    assert (origin["op"], origin["rows"]) == (name, [0 if op is half_attention else BAD_ROW])
    assert origin["source"]["text"].startswith(line)
    assert (origin["why"] == "a float16 overflow in the derivative") == ("half" in op.__name__)


@pytest.mark.parametrize("bad_step", [3, 100])
def test_a_product_that_was_given_a_hidden_value_is_innocent(files, bad_step):
    origin = origin_of(hidden_before_a_product, bad_step, files)
    assert "h / h.abs()" in origin["source"]["text"]


@pytest.mark.parametrize("bad_step", [3, 100])
def test_an_op_with_no_hook_is_placed_between_two_modules(files, bad_step):
    origin = origin_of(wide_product, bad_step, files)
    assert (origin["op"], origin["source"]) == (None, None)
    bounds = [(each["tensor"], each["source"]["text"]) for each in origin["between"]]
    assert bounds == [("1.a", "h = self.a(x)"), ("1.b", "return self.b(h)")]


def test_a_custom_function_is_left_as_it_was(files):
    origin_of(function, 0, files)
    assert "__init__" not in vars(torch.autograd.function.BackwardCFunction)


@pytest.mark.parametrize(
    ("dtype", "scale", "reason"),
    [
        (torch.float16, 1e-3, "it divided by a second moment that is zero in float16"),
        (torch.float32, 1e25, "its state overflowed float32"),
    ],
)
def test_an_update_from_finite_gradients_is_the_optimizers_doing(files, dtype, scale, reason):
    model = nn.Linear(16, 16).to(dtype)
    optimizer = torch.optim.Adam(model.parameters())
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        for _ in range(3):
            (model(torch.randn(4, 16, dtype=dtype)).mean() * scale).backward()
            optimizer.step()
            optimizer.zero_grad()
    origin = files.diagnose()["origin"]
    assert origin["step"] == 0
    assert origin["why"].startswith("an optimizer update from finite gradients: " + reason)


class SignSGD(torch.optim.Optimizer):
    def __init__(self, parameters, style):
        super().__init__(parameters, {})
        self.style = style

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            with torch.set_grad_enabled(self.style == "through_data"):
                getattr(self, self.style)(parameter, parameter.grad)

    def out_of_place(self, parameter, gradient):
        sign = gradient / gradient.abs()
        parameter.add_(sign + 0.1 * parameter, alpha=-1e-3)

    def in_place(self, parameter, gradient):
        parameter.addcdiv_(gradient, gradient.abs(), value=-1e-3)

    def through_data(self, parameter, gradient):
        decay = 0.1 * parameter.data
        sign = gradient / gradient.abs()
        parameter.data.add_(decay + sign, alpha=-1e-3)


def origin_after_zero_gradients(files, model, optimizer, bad_step, clip=lambda: None):
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        for step in range(bad_step + 2):
            (model(torch.randn(4, 16)).square().mean() * (step != bad_step)).backward()
            clip()
            optimizer.step()
            optimizer.zero_grad()
    origin = files.diagnose()["origin"]
    assert origin["step"] == bad_step
    return origin


@pytest.mark.parametrize("bad_step", [3, 100])
@pytest.mark.parametrize("style", ["out_of_place", "in_place", "through_data"])
def test_an_optimizer_in_python_gets_its_op_and_line(files, style, bad_step):
    model = nn.Sequential(Block(), Block())
    origin = origin_after_zero_gradients(files, model, SignSGD(model.parameters(), style), bad_step)
    assert origin["op"] == ("addcdiv" if style == "in_place" else "div")
    assert "gradient.abs()" in origin["source"]["text"]
    assert origin["why"].startswith("an optimizer update from finite gradients")


@pytest.mark.parametrize("bad_step", [3, 100])
@pytest.mark.parametrize("style", ["in_place", "no_grad", "assigned", "unseen"])
def test_a_gradient_that_clipping_spoils_is_not_blamed_on_the_model(files, style, bad_step):
    model = nn.Sequential(Block(), Block())

    def clip():
        for each in model.parameters():
            norm = each.grad.norm()
            if style == "assigned":
                each.grad = each.grad / norm
            elif style == "unseen":
                torch._foreach_div_([each.grad], [norm])
            else:
                with torch.set_grad_enabled(style == "in_place"):
                    each.grad.div_(norm)

    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    origin = origin_after_zero_gradients(files, model, optimizer, bad_step, clip)
    assert "clipping" in origin["why"]
    assert origin["source"] is None if style == "unseen" else "norm" in origin["source"]["text"]
