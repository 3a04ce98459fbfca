"""Copies tensors for a replay: at once, or on a GPU only if a sentinel turns out to be bad."""

import itertools
import math
import threading
import weakref
from typing import Any, NamedTuple

import torch

from healthpill import _native
from healthpill._torch.tensors import TORCH

_ids = itertools.count()
# Guards the next two, and is held until a copy that was taken has reached its owner.
_lock = threading.Lock()
_awaited: "weakref.WeakValueDictionary[int, Copies]" = weakref.WeakValueDictionary()
_devices: set[int] = set()


class _Layout(NamedTuple):
    dtype: Any
    shape: Any
    strides: Any
    extent: int  # In bytes, from its first element to the end of its last.


def bytes_to_copy(tensor: Any, gate: _native.Gate | None) -> int:
    if gate is None or tensor.is_contiguous():
        return int(tensor.nbytes)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int((1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize)


class Copies:
    def __init__(self, tensors: list[Any], gate: _native.Gate | None, most_bytes: int) -> None:
        self.devices = [str(each.device) for each in tensors]
        self.refusal = ""  # Why the GPU was not asked for them.
        self._bytes: bytes | None = None
        # A GPU's op may take a number in a tensor on the CPU.
        self._parts = [
            each.detach().clone()
            if gate is None or (each.is_cpu and each.dim() == 0)
            else _Layout(each.dtype, each.shape, each.stride(), bytes_to_copy(each, gate))
            for each in tensors
        ]
        gated = [
            each for each, part in zip(tensors, self._parts, strict=True) if type(part) is _Layout
        ]
        self._is_gated = bool(gated)
        if gate is not None and gated:
            self._ask(gate, gated, most_bytes)

    def take(self) -> list[Any] | None:
        """On the CPU. None if the GPU has not made them."""
        collect()
        if self._is_gated and self._bytes is None:
            return None
        tensors, start = [], 0
        for part in self._parts:
            if not isinstance(part, _Layout):
                tensors.append(part.cpu())
                continue
            tensors.append(_from_bytes((self._bytes or b"")[start : start + part.extent], part))
            start += math.ceil(part.extent / _native.COPY_ALIGNMENT) * _native.COPY_ALIGNMENT
        return tensors

    def _ask(self, gate: _native.Gate, tensors: list[Any], most_bytes: int) -> None:
        with _lock:
            _awaited[number := next(_ids)] = self
        answer = gate.copy_if_bad(TORCH, number, tensors, most_bytes)
        if isinstance(answer, str):
            self.refusal = answer
        elif answer not in _devices:
            with _lock:
                _devices.add(answer)


def collect() -> None:
    """Takes what the GPUs have copied, which makes room for more."""
    with _lock:
        for device in _devices:
            while copy := _native.take_copy(device):
                if owner := _awaited.get(copy[0]):
                    owner._bytes = copy[1]


def _from_bytes(data: bytes, layout: _Layout) -> Any:
    if not data:
        return torch.empty(layout.shape, dtype=layout.dtype, device="cpu")
    flat = torch.frombuffer(bytearray(data), dtype=layout.dtype)
    return flat.as_strided(layout.shape, layout.strides)
