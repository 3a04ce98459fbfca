"""A classifier grows so sure of itself that it takes the log of a zero.

Start `healthpill serve`, run this, and then `healthpill diagnose`.
"""

import torch
from torch import nn

import healthpill


class LogProbabilities(nn.Module):
    def forward(self, probabilities: torch.Tensor) -> torch.Tensor:
        return torch.log(probabilities)  # log_softmax of the logits would have been safe.


torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4), nn.Softmax(-1), LogProbabilities()
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.45, momentum=0.9)

with healthpill.watch(model, optimizer, run="pytorch-example") as watcher:
    for step in range(100):
        x = 3 * torch.randn(64, 8)
        loss = nn.functional.nll_loss(model(x), x[:, :4].argmax(-1))
        watcher.log("loss", loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 9 and not watcher.check():
            print(f"step {step}: the weights are not finite, so no checkpoint is saved")
            break
