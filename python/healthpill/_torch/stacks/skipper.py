"""Leaves out a call of a torch.optim.Optimizer's `step`, which no hook can do by itself."""

import functools
import types
from collections.abc import Callable
from typing import Any

from healthpill._torch import compat
from healthpill._torch.patches import Patches
from healthpill._torch.stacks.stack import parameters_of


class _Skipped(BaseException):
    """Unwinds `step`. Its argument is the closure's loss."""


class Skipper:
    def __init__(self, optimizer: Any, on_skipped: Callable[[], None]) -> None:
        """`on_skipped` stands in for the hook that would have followed the step."""
        self._optimizer = optimizer
        self._on_skipped = on_skipped
        self._is_in_wrapper = False
        self._hidden: dict[Any, Any] = {}

    def wrap_step(self, patches: Patches) -> None:
        original = self._optimizer.step

        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            was_in_wrapper, self._is_in_wrapper = self._is_in_wrapper, True
            try:
                return original(*args, **kwargs)
            except _Skipped as skipped:
                (loss,) = skipped.args
            finally:
                self._is_in_wrapper = was_in_wrapper
            self._on_skipped()
            return loss

        compat.skip_code(step.__code__)
        functools.update_wrapper(step, original)
        # A scheduler takes it for a bound method.
        patches.attribute(self._optimizer, "step", types.MethodType(step, self._optimizer))

    def skip(self, loss: Any) -> None:
        """From within `step`. The bad gradients become zeros, so that no later step meets them."""
        with_gradients = [each for each in parameters_of(self._optimizer) if each.grad is not None]
        with compat.without_modes():
            for each in with_gradients:
                each.grad.detach().zero_()
        if self._is_in_wrapper:
            raise _Skipped(loss)
        # The optimizer was found only in this call. It leaves a parameter with no gradient alone.
        for each in with_gradients:
            self._hidden[each], each.grad = each.grad, None

    def give_gradients_back(self) -> bool:
        """After `step`. Returns whether any were hidden from it."""
        hidden, self._hidden = self._hidden, {}
        for parameter, gradient in hidden.items():
            parameter.grad = gradient
        return bool(hidden)
