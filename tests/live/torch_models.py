"""Small PyTorch models, and a loop that trains them."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 16)
        self.relu = nn.ReLU(inplace=True)
        self.down = nn.Linear(16, 8)

    def forward(self, x):
        y = self.down(self.relu(self.up(x)))
        y += x
        return y


class Log(nn.Module):
    def forward(self, x):
        return torch.log(x)


class Net(nn.Module):
    """Large inputs saturate its softmax, and it takes the log of a zero."""

    def __init__(self, wrap=lambda block, x: block(x)):
        torch.manual_seed(0)
        super().__init__()
        self.wrap = wrap
        self.blocks = nn.ModuleList([Block(), Block()])
        self.softmax = nn.Softmax(-1)
        self.log = Log()

    def forward(self, x):
        for block in self.blocks:
            x = self.wrap(block, x)
        return self.log(self.softmax(x))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 10), nn.Tanh(), nn.Linear(10, 2))


def batch(step):
    """With three dimensions, for which Linear returns a view."""
    return torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(step))


def train(model, optimizer, steps, data=batch, before_update=lambda step: None):
    for step in range(steps):
        optimizer.zero_grad()
        model(data(step)).square().mean().backward()
        before_update(step)
        optimizer.step()


def huge_at(bad_step):
    return lambda step: batch(step) * (1000 if step == bad_step else 1)


def same_weights(a, b):
    return all(map(torch.equal, a.parameters(), b.parameters()))
