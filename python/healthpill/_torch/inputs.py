"""A step's model inputs and suspect calls, kept until it is known whether it went wrong."""

import collections
from typing import Any, BinaryIO

import torch

from healthpill._replay.file import Failure
from healthpill._torch import compat
from healthpill._torch.compat import version_of
from healthpill._torch.units import StepUnits

_MOST_TENSORS = 1024
_MOST_PINNED_BYTES = 64 << 10


class StepInputs:
    """Refers to the tensors of the latest calls that fit, and copies them only in `hold`."""

    def __init__(self, most_bytes: int, large_blocks: dict[str, int]) -> None:
        self.units = StepUnits(most_bytes, large_blocks)
        self._most_bytes = most_bytes
        self._tensors: collections.deque[tuple[str, Any, int]] = collections.deque()
        self._bytes = 0
        self._copies: list[tuple[str, Any]] = []
        self._copied_bytes = 0

    def has_batch(self) -> bool:
        return bool(self._copies)

    def failure(self, run: str, origin: dict[str, Any]) -> Failure | None:
        return self.units.failure(run, origin, self._most_bytes - self._copied_bytes)

    def add(self, name: str, tensor: Any) -> None:
        is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        if not is_plain or tensor.is_nested or tensor.nbytes > self._most_bytes:
            return
        # A slice of a data set would keep all of that alive.
        is_slice = tensor.untyped_storage().nbytes() > max(_MOST_PINNED_BYTES, 2 * tensor.nbytes)
        tensor = tensor.detach().clone() if is_slice else tensor.detach()
        self._tensors.append((name, tensor, version_of(tensor)))
        self._bytes += tensor.nbytes
        while self._bytes > self._most_bytes or len(self._tensors) > _MOST_TENSORS:
            self._bytes -= self._tensors.popleft()[1].nbytes

    def hold(self) -> None:
        """One that has been overwritten is left out."""
        tensors, self._tensors, self._bytes = self._tensors, collections.deque(), 0
        with compat.without_modes():
            for name, tensor, version in list(tensors):
                if (
                    version_of(tensor) == version
                    and self._copied_bytes + tensor.nbytes <= self._most_bytes
                ):
                    self._copied_bytes += tensor.nbytes
                    self._copies.append((name, tensor.clone()))

    def save(self, file: BinaryIO) -> None:
        """As a list with a dict for each call."""
        calls: list[dict[str, Any]] = []
        with compat.without_modes():
            for name, tensor in self._copies:
                if not calls or name in calls[-1]:
                    calls.append({})
                calls[-1][name] = tensor.cpu()
            torch.save(calls, file)
