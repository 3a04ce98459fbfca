"""What the rules need to know of a PyTorch trainer, beyond its model's tensors."""

from collections.abc import Iterable
from typing import Any

import torch

from healthpill._arrays import read_number
from healthpill._native import Reading, Record
from healthpill._records import (
    MOST_TENSORS_IN_A_PROBE,
    PROBED_LOSSES,
    ProbeKind,
    Role,
    learning_rate_name,
)
from healthpill._torch.journal import Journal
from healthpill._torch.ops.values import Value


class Probes:
    """Nothing here waits for the GPU."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._recorder = journal.recorder
        self._probed_losses = 0
        # Both are by the optimizer's id. One weight stands for all that an optimizer has.
        self._samples: dict[int, tuple[str, Any]] = {}
        self._leftovers: dict[int, list[tuple[str, Reading | str]]] = {}  # Until it is cleared.

    def record_learning_rate(self, optimizer: Any, number: int) -> None:
        """The highest of the optimizer's groups. `number` counts the model's optimizers."""
        name = learning_rate_name(number)
        rates = [group["lr"] for group in optimizer.param_groups if group.get("lr") is not None]
        if not rates or not self._recorder.wants(name):
            return
        tensor = next((rate for rate in rates if isinstance(rate, torch.Tensor)), None)
        reading = read_number(max(rates)) if tensor is None else self._journal.read(name, tensor)
        self._recorder.add(Record(name, Role.OTHER, reading, None))

    def on_loss_function(self, name: str, prediction: Any, target: Any, value: Value) -> None:
        """`value` is the prediction's."""
        if self._probed_losses == PROBED_LOSSES or not self._recorder.watching:
            return
        self._probed_losses += 1
        tensors = [
            (value.name or "the prediction", value.reading or self._journal.read(name, prediction)),
            ("the target", self._journal.read(name, target)),
        ]
        self._recorder.probe(ProbeKind.LOSS, tensors, name, _maker_of(value))

    def before_backward(self) -> None:
        for key, leftovers in list(self._leftovers.items()):
            name, weight = self._samples[key]
            if weight.grad is None or not self._recorder.watching:
                del self._leftovers[key]
            elif len(leftovers) < MOST_TENSORS_IN_A_PROBE:  # Its optimizer may never step again.
                leftovers.append((name, self._journal.read(name, weight.grad)))

    def after_update(self, optimizer: Any, weights: Iterable[tuple[str, Any]]) -> None:
        """`weights` are the model's own, of those that the optimizer has."""
        key = id(optimizer)
        if leftovers := self._leftovers.pop(key, None):
            self._recorder.probe(ProbeKind.LEFTOVER_GRADIENT, leftovers)
        if key not in self._samples or self._samples[key][1].grad is None:
            trained = (each for each in weights if each[1].grad is not None)
            if (sample := min(trained, key=lambda each: each[1].numel(), default=None)) is None:
                return
            self._samples[key] = sample
        self._leftovers[key] = []


def _maker_of(value: Value) -> str:
    """The op that computed it, behind any that only picked some of its values."""
    while value.function is not None and value.function.is_move and value.operands:
        if not isinstance(value.operands[0], Value) or len(value.operands) > 1:
            break
        value = value.operands[0]
    return "" if value.function is None else value.function.name
