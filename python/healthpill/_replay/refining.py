"""Finds the op within a block, by watching the block run eagerly."""

import logging
import tempfile
from typing import Any, NamedTuple

import torch

from healthpill._diagnosis import diagnose
from healthpill._replay import file
from healthpill._replay.file import Unit
from healthpill._replay.running import Run, Variant
from healthpill._torch import mode
from healthpill._torch.watcher import watch

# What a diagnosis says of an op. The rest of an origin is about the training run.
_OF_THE_OP = ("op", "op_output", "why", "remedy", "source", "caller", "inputs", "rows")
_OF_A_GUESS: dict[str, Any] = {
    "through": [],
    "candidates": [],
    "between": [],
    "blind_spots": [],
    "remark": None,
}


class Refined(NamedTuple):
    origin: dict[str, Any]
    ops: list[Unit]


class _Model(torch.nn.Module):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.block = run.call.function
        self.run = run

    def forward(self) -> list[Any]:
        return self.run.forward()


def refine(block: Unit, origin: dict[str, Any]) -> Refined | None:
    """None if no op is found."""
    run = Run(block, Variant())
    model = _Model(run)
    leaves = [each for each in run.tensors.values() if each.requires_grad]
    optimizer = torch.optim.SGD(leaves, lr=1) if block.is_backward else None
    logging.getLogger("healthpill").setLevel(logging.CRITICAL)
    mode.for_this_thread().ops.hooks_every_derivative = True
    with tempfile.TemporaryDirectory(prefix="healthpill-") as logdir:
        options: dict[str, Any] = {"on_failure": "report", "save_bytes": 4 * block.size + (1 << 30)}
        with run.settings(), watch(model, optimizer, logdir=logdir, detail="full", **options):
            outputs = model()
            if optimizer:
                torch.autograd.backward(*run.roots(outputs))
                optimizer.step()
        found = diagnose(logdir)["origin"]
        if not found or not found["op_output"]:
            return None
        units = file.load(found["saved_unit"]).units if found["saved_unit"] else []
    refined = origin | _OF_A_GUESS | {key: found[key] for key in _OF_THE_OP}
    return Refined(refined, [each for each in units if not each.is_block])
