"""Perceptrons on made-up tables, each with an unusual way to batch or an unusual loss."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from detection.checks import require_below
from detection.loop import Batch, Job, accuracy_above, loss_below, warmup_cosine

FEATURES = 8
CLASSES = 4


def perceptron(
    inputs: int, outputs: int, activation: type[nn.Module], width: int = 32
) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width),
        activation(),
        nn.Linear(width, width),
        activation(),
        nn.Linear(width, outputs),
    )


def quadrants(count: int) -> Batch:
    x = torch.randn(count, FEATURES)
    return x, 2 * (x[:, 0] + x[:, 1] > 0) + (x[:, 2] > x[:, 3])


def curve(count: int, noise: float) -> Batch:
    x = torch.randn(count, FEATURES)
    return x, x[:, :1].sin() + 0.5 * x[:, 1:2] + noise * torch.randn(count, 1)


def classifier() -> Job:
    model = perceptron(FEATURES, CLASSES, nn.ReLU)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    check = accuracy_above(0.9, model, lambda: quadrants(500))
    return Job(model, optimizer, lambda: quadrants(32), functional.cross_entropy, 300, check)


def batch_of_one() -> Job:
    model = perceptron(FEATURES, CLASSES, nn.ReLU)
    optimizer = torch.optim.SGD(model.parameters(), 0.08)
    check = accuracy_above(0.65, model, lambda: quadrants(500))
    return Job(model, optimizer, lambda: quadrants(1), functional.cross_entropy, 400, check)


def batch_of_two() -> Job:
    model = perceptron(FEATURES, 1, nn.GELU)

    def check(losses: list[float]) -> None:
        x, y = curve(500, noise=0)
        require_below("the test error", functional.mse_loss(model(x), y).item(), 0.15)

    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    return Job(model, optimizer, lambda: curve(2, noise=0.2), functional.mse_loss, 400, check)


def full_batch() -> Job:
    """Converges until rounding is all that is left of the loss."""
    model = perceptron(FEATURES, 1, nn.Tanh)
    table = curve(8, noise=0.1)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.8)
    return Job(model, optimizer, lambda: table, functional.mse_loss, 400, loss_below(1e-9))


def epochs() -> Job:
    """Each epoch has four batches of 16, and one of 2."""
    model = perceptron(FEATURES, CLASSES, nn.ReLU)
    x, y = quadrants(66)

    def shuffled() -> Iterator[Batch]:
        while True:
            for rows in torch.randperm(len(x)).split(16):
                yield x[rows], y[rows]

    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    check = accuracy_above(0.95, model, lambda: (x, y))
    return Job(model, optimizer, shuffled().__next__, functional.cross_entropy, 300, check)


def ordered_epochs() -> Job:
    """The same three batches come round in the same order, and the last is short."""
    model = perceptron(FEATURES, 1, nn.ReLU)
    x, y = quadrants(70)
    is_odd = (y[:, None] % 2).float()
    batches = itertools.cycle(zip(x.split(32), is_odd.split(32), strict=True))
    model.append(nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    return Job(model, optimizer, batches.__next__, nn.BCELoss(), 200, loss_below(0.05))


def gaussian_likelihood() -> Job:
    """The loss starts above zero and ends below it."""

    def criterion(output: Tensor, y: Tensor) -> Tensor:
        mean, log_variance = output.chunk(2, -1)
        return ((y - mean).square() * (-log_variance).exp() + log_variance).mean() / 2

    model = perceptron(FEATURES, 2, nn.Tanh)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    job = Job(model, optimizer, lambda: curve(16, noise=0.1), criterion, 300, loss_below(-0.7))
    job.schedule = warmup_cosine(10, job.steps)
    job.microbatches = 3
    return job
