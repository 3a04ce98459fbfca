"""A small transformer's training step, with and without something watching it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import healthpill

Step = Callable[[], object]


def _training() -> tuple[Any, Any, Step]:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    x, y = torch.randn(2, 8, 128, 256)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    step()
    return model, optimizer, step


def plain_step() -> Step:
    return _training()[2]


def anomaly_step() -> Step:
    step = plain_step()

    def detecting() -> None:
        with torch.autograd.set_detect_anomaly(True):
            step()

    return detecting


@contextlib.contextmanager
def watched_step(address: str, every: int = 1) -> Iterator[Step]:
    model, optimizer, step = _training()
    with healthpill.watch(model, optimizer, address, every=every) as watcher:

        def stored_step() -> None:
            step()
            watcher.flush()  # Or else the sending and storing would slow the next rival's turn.

        yield stored_step
    if watcher.dropped:
        raise RuntimeError("records were dropped, so the figure would flatter")
