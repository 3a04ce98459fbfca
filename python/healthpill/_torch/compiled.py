"""The one way for a hook to see a tensor under torch.compile without changing the graph's course.

It is a custom op, which claims to mutate a buffer so that the compiler neither removes nor reorders
it. What varies between modules or steps is a tensor's value, or is decided inside the op: anything
else would be a constant of the graph, and a reason to recompile.
"""

import itertools
import weakref
from typing import Any, Protocol

import torch


class Receiver(Protocol):
    def receive(self, suffix: str, tensor: Any, is_gradient: bool) -> None: ...


_receivers: "weakref.WeakValueDictionary[int, Receiver]" = weakref.WeakValueDictionary()
_numbers = itertools.count()

_library = torch.library.Library("healthpill", "DEF")
_library.define(
    "tap(Tensor tensor, Tensor receiver, str suffix, bool is_gradient, Tensor(a!) buffer) -> ()",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout),
)


def _tap(tensor: Any, receiver: Any, suffix: str, is_gradient: bool, buffer: Any) -> None:
    if (found := _receivers.get(receiver.item())) is not None:
        found.receive(suffix, tensor, is_gradient)


_library.impl("tap", _tap, "CompositeExplicitAutograd")
_library.impl("tap", lambda *arguments: None, "Meta")
_forward_buffer = torch.zeros(1, device="cpu")
_backward_buffer = torch.zeros(1, device="cpu")


def enrol(receiver: Receiver) -> Any:
    """The handle by which `tap` finds it, for as long as it lives."""
    number = next(_numbers)
    _receivers[number] = receiver
    return torch.tensor([number], device="cpu")


def tap(tensor: Any, handle: Any, suffix: str) -> None:
    torch.ops.healthpill.tap(tensor.detach(), handle, suffix, False, _forward_buffer)


def tap_gradient(tensor: Any, handle: Any, suffix: str) -> None:
    def hook(gradient: Any) -> Any:
        torch.ops.healthpill.tap(gradient, handle, suffix, True, _backward_buffer)
        return gradient

    tensor.register_hook(hook)
