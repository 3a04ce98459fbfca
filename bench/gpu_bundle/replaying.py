"""Saving a failure on the card, and replaying it."""

import json
import subprocess
from typing import Any

import torch
from torch import nn

from gpu_bundle.rig import Rig
from servers import HEALTHPILL

__all__ = ["replay"]

_WIDTH, _BAD_STEP = 256, 70


class Block(nn.Module):
    def __init__(self, fault: str) -> None:
        super().__init__()
        self.linear, self.fault = nn.Linear(_WIDTH, _WIDTH, bias=False), fault

    def forward(self, x: Any) -> Any:
        h = nn.functional.dropout(self.linear(x), 0.1)
        energy = h.square().mean(1, keepdim=True)
        if self.fault == "exp":
            return x + 1e-3 * (20.0 * (energy == 0) + h.tanh()).half().exp()
        return x + 1e-3 * energy.sqrt() if self.fault == "backward of sqrt" else x + 1e-3 * h


def replay(rig: Rig) -> None:
    """A row of zeros fails in the second block, in a light step."""
    for number, (fault, cause) in enumerate(
        {"exp": "precision", "backward of sqrt": "repeatable"}.items()
    ):
        model = nn.Sequential(Block(""), Block(fault), Block("")).to(rig.device)
        optimizer, run = torch.optim.SGD(model.parameters(), 1e-3), f"replay{number}"
        with rig.watch(model, optimizer, run):
            for step in range(_BAD_STEP + 3):
                x = torch.randn(512, _WIDTH, device=rig.device)
                x[5] *= step != _BAD_STEP
                optimizer.zero_grad()
                (model(x) - 1).square().mean().backward()
                optimizer.step()
        command = [str(HEALTHPILL), "replay", "--logdir", rig.logdir, "--run", run, "--format=json"]
        command += ["--script", f"{rig.logdir}/{run}.py"]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        origin = result["origin"]
        assert (origin["step"], origin["op"], result["cause"]) == (_BAD_STEP, fault, cause), result
