"""A small classifier, with flags that break it. It knows nothing of healthpill."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--bad_batch", type=int, help="the step whose data is in the wrong units")
parser.add_argument("--gelu", default="none", choices=["none", "tanh"], help="its approximation")
flags = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential()
model.add_module("hidden", nn.Linear(8, 32))
model.add_module("gelu", nn.GELU(flags.gelu))
model.add_module("head", nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

for step in range(120):
    x = torch.randn(64, 8)
    labels = (x[:, :4] + 0.5 * torch.randn(64, 4)).argmax(1)
    loss = nn.functional.cross_entropy(model(100 * x if step == flags.bad_batch else x), labels)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
