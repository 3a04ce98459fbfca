"""One output of a module, and the hooks for its gradient."""

import collections
import weakref
from typing import Any

import torch

from healthpill._native import Reading
from healthpill._records import Role
from healthpill._torch import compiled
from healthpill._torch.journal import Journal

_GRADIENT = Role.GRADIENT  # An enum's member is slow to look up.


class Sighting:
    """One output and its gradient's hooks. A container often returns its last child's tensor, which
    is then read once and has several names."""

    __slots__ = ("_has_come", "_journal", "_shape", "names", "reading", "tensor", "version")

    def __init__(self, journal: Journal, name: str, tensor: Any, version: int) -> None:
        self.names = [name]  # Its gradient goes by all of them, the outermost module's first.
        self.tensor = weakref.ref(tensor)
        self.version = version
        self.reading: Reading | str = ""
        self._journal = journal
        self._has_come = False
        if tensor.grad_fn is None:
            return
        _add_hook(tensor, self._on_gradient)
        # After an in-place op on a view, only a hook on its base fires.
        base = tensor._base
        if base is not None and base.grad_fn is not None and base.numel() == tensor.numel():
            has_plain_shape = type(tensor) is torch.Tensor and not tensor.is_nested
            self._shape = tensor.shape if has_plain_shape else None
            _add_hook(base, self._on_base_gradient)

    @compiled.never_compiled
    def _on_gradient(self, gradient: Any, shape: Any = None) -> None:
        self._has_come = True
        journal = self._journal
        if gradient is None or not journal.recorder.watching:
            return
        reading = journal.read(self.names[0], gradient)
        if shape is not None and not isinstance(reading, str):
            reading.shape = shape
        for name in self.names:
            journal.gradient(name, _GRADIENT, reading)

    @compiled.never_compiled
    def _on_base_gradient(self, gradient: Any) -> None:
        if not self._has_come:
            self._on_gradient(gradient, self._shape)
        self._has_come = False


def _add_hook(tensor: Any, hook: Any) -> None:
    """As `register_hook`, whose handle costs more than all the rest and is not needed."""
    if type(tensor) is not torch.Tensor or tensor._backward_hooks is not None:
        tensor.register_hook(hook)
        return
    hooks = tensor._backward_hooks = collections.OrderedDict()
    tensor.grad_fn._register_hook_dict(tensor)
    hooks[-1] = hook  # Handles count from zero.
