"""The one way for a hook to see a tensor under torch.compile without changing the graph's course.

It is a custom op with an ordered side effect, so that the compiler neither removes nor reorders it.
What varies between modules or steps is a tensor's value, or is decided inside the op: anything
else would be a constant of the graph, and a reason to recompile.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

Hook = TypeVar("Hook", bound=Callable[..., None])


class Receiver(Protocol):
    def receive(self, suffix: str, tensor: Any, is_gradient: bool) -> None: ...


_receivers: "weakref.WeakValueDictionary[int, Receiver]" = weakref.WeakValueDictionary()
_numbers = itertools.count()

_library = torch.library.Library("healthpill", "DEF")
_library.define(
    "tap(Tensor tensor, Tensor receiver, str suffix, bool is_gradient) -> ()",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout),
)


def _tap(tensor: Any, receiver: Any, suffix: str, is_gradient: bool) -> None:
    if (found := _receivers.get(receiver.item())) is not None:
        found.receive(suffix, tensor, is_gradient)


_library.impl("tap", _tap, "CompositeExplicitAutograd")
_library.impl("tap", lambda *arguments: None, "Meta")
_register_effectful_op(torch.ops.healthpill.tap.default, _EffectType.ORDERED)


def only_inlined(hook: Hook) -> Hook:
    """Dynamo traces it as part of its caller. Called from plain Python it is not compiled, where
    otherwise it would become a graph of its own."""
    set_code_exec_strategy(hook.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return hook


def survive_ddp() -> Callable[[], None]:
    """Returns what undoes it.

    Where DDP cuts a graph into buckets, PyTorch mistakes a side effect's token for an output, and
    fails to compile. Inductor always takes the tokens out first; this makes other backends do so.
    """
    config = torch._functorch.config
    undo = functools.partial(setattr, config, "unlift_effect_tokens", config.unlift_effect_tokens)
    config.unlift_effect_tokens = True
    return undo


def enrol(receiver: Receiver) -> Any:
    """The handle by which `tap` finds it, for as long as it lives."""
    number = next(_numbers)
    _receivers[number] = receiver
    return torch.tensor([number], device="cpu")


def tap(tensor: Any, handle: Any, suffix: str) -> None:
    torch.ops.healthpill.tap(tensor.detach(), handle, suffix, False)


def tap_gradient(tensor: Any, handle: Any, suffix: str) -> None:
    def hook(gradient: Any) -> Any:
        torch.ops.healthpill.tap(gradient, handle, suffix, True)
        return gradient

    tensor.register_hook(hook)
