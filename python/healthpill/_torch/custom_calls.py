"""Gets at the arguments of a custom autograd function, whose `apply` is native code.

That code makes the function's node, and then looks up its `forward`. Between those two moments,
and at no other time, a property on the functions' metaclass answers the lookup. So the user's class
stays as it is, and Dynamo never meets anything of ours.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from torch.autograd.function import FunctionMeta

from healthpill._torch import compat, compiled

_of_thread = threading.local()


def at_next_forward(node: Any, take: Callable[[Any, tuple[Any, ...]], None]) -> None:
    """`take` gets the function's `apply`, and its arguments."""
    _of_thread.request = node, take
    FunctionMeta.forward = _LOOKUP


@compiled.never_compiled
def _look_up(function: Any) -> Any:
    with contextlib.suppress(AttributeError):  # Another thread may have been first.
        del FunctionMeta.forward
    forward = function.forward
    node, take = vars(_of_thread).pop("request", (None, None))
    if node is None or compat.custom_function_of(node) is not function:
        return forward

    return functools.partial(_take_and_call, take, node, forward)


def _take_and_call(take: Any, node: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs:
        take(compat.custom_function_of(node).apply, args[1:] if args and args[0] is node else args)
    return forward(*args, **kwargs)


compat.skip_code(_take_and_call.__code__)

_LOOKUP = property(_look_up)
