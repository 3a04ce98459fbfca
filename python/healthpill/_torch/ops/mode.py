"""The torch function mode through which ops are noted. All watchers on a thread share one."""

import contextlib
import functools
import math
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch.autograd.function import BackwardCFunction

from healthpill._native import Reading
from healthpill._recorder import Recorder
from healthpill._records import Inquiry, Line, OperandKind
from healthpill._torch import compiled, source
from healthpill._torch.ops import fast_paths, stack
from healthpill._torch.ops.derivatives import Derivative, can_be_singular
from healthpill._torch.ops.functions import FUNCTIONS, READS_NUMBER, TESTS_FINITENESS, Function
from healthpill._torch.ops.inspected import Inspected
from healthpill._torch.ops.log import OpLog
from healthpill._torch.ops.values import Search, Value
from healthpill._torch.tensors import examine

_Tensor = torch.Tensor
_is_compiling = torch.compiler.is_compiling
_SCALING_THE_LOSS = torch.amp.GradScaler.scale.__code__
_PROPERTY, _BACKWARD = FUNCTIONS["__get__"], FUNCTIONS["backward"]
_INSPECTS = READS_NUMBER | TESTS_FINITENESS
_MOST_SEARCHED_FOR_HIDDEN = 16  # Ops before the one that hides.


class Listener(Protocol):
    recorder: Recorder

    def on_loss(self, tensor: Any, value: Value) -> None:
        """`value` is that of the tensor before any loss scaler multiplied it."""

    def on_loss_function(self, name: str, prediction: Any, target: Any, value: Value) -> None:
        """`value` is the prediction's."""

    def on_scaler(self, scaler: Any) -> None: ...

    def ask_of_gradient(self, inquiry: Inquiry) -> None: ...


class Ops(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.log = OpLog(self._hook_custom_function)
        self.inspected = Inspected()
        self.steps_ended = 0  # Of all the listeners.
        self.caller: Line | None = None  # The user's line that is calling the model.
        self._thread = threading.get_ident()
        self._listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self._is_noting = False
        self._is_on_stack = False
        self._is_past_backward = False
        self._has_ended_a_step = False

    @property
    def is_here(self) -> bool:
        return threading.get_ident() == self._thread

    def join(self, listener: Listener) -> None:
        self._listeners.add(listener)
        self.log.usual.clear()  # An earlier model's NaN must not make this one's look usual.
        weakref.finalize(listener, self.update).atexit = False
        self._has_ended_a_step = False
        self.update()

    def leave(self, listener: Listener) -> None:
        self._listeners.discard(listener)
        self.inspected.clear()
        self.log.clear()
        self.update()

    def end_step(self) -> None:
        self._has_ended_a_step |= self._is_noting
        self._is_past_backward = False
        self.steps_ended += 1
        self.exit_model()
        self.inspected.clear()
        self.log.clear()
        self.update()

    def update(self, is_in_optimizer: bool = False) -> None:
        """Leaves PyTorch's stack of modes while there is nothing to note, since each call costs a
        microsecond. Compiled code would be compiled again for that, so with any, it stays."""
        listeners = list(self._listeners)
        self._is_noting = not is_in_optimizer and any(each.recorder.watching for each in listeners)
        stays = compiled.has_met_ops or not (self._has_ended_a_step or is_in_optimizer)
        is_wanted = self._is_noting or (bool(listeners) and stays)
        if is_wanted != self._is_on_stack and self.is_here and stack.place(self, is_wanted):
            self._is_on_stack = is_wanted
        fast_paths.keep_open(self, self._stepping_aside if listeners else None)

    def enter_model(self) -> None:
        self.update()
        self._is_past_backward = False
        self.log.is_in_model = True
        self.caller = source.users_line(sys._getframe())

    def exit_model(self) -> None:
        self.log.is_in_model = False
        self.caller = None

    def watched(self, tensor: Any, name: str, reading: Reading | str | None) -> Search | None:
        """The search for what spoiled a tensor, unless it is known that nothing has."""
        if type(tensor) is not _Tensor or not self._is_noting or not self.is_here:
            return None
        value = self.log.value_of(tensor)
        self.log.alias(tensor, value)
        value.name = value.name or name
        return self.log.search(value, reading if isinstance(reading, Reading) else None, name)

    @compiled.only_inlined
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if _is_compiling():
            compiled.meet_ops()
            return func(*args, **kwargs)
        if not self._is_noting:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if (function := FUNCTIONS[name]) is None:
            if name in _INSPECTS and args and not (self.log.is_in_model or self._is_past_backward):
                self.inspected.note(args[0], self.log, is_test=name in TESTS_FINITENESS)
            return func(*args, **kwargs)
        if function is _PROPERTY:
            result = func(*args, **kwargs)
            if type(result) is _Tensor:
                self._note_property(func.__self__.__name__, args[0], result)
            return result
        if function is _BACKWARD:
            return self._run_backward(func, args, kwargs)
        # What follows a backward pass without gradients is clipping, or an update.
        if (self._is_past_backward and not torch.is_grad_enabled()) or torch._C._is_tracing():
            return func(*args, **kwargs)
        if function.is_in_place or (kwargs and _has_target(kwargs)):
            return self._run_in_place(function, func, args, kwargs)
        result = func(*args, **kwargs)
        try:
            self._note(function, args, kwargs, result)
        except Exception as error:
            self._warn(error)
        return result

    def _note(self, function: Function, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        if type(result) is _Tensor:
            if not _is_noted(result) or (args and result is args[0]):
                return
            results = [result]
        elif isinstance(result, tuple | list):
            results = [each for each in result if type(each) is _Tensor and _is_noted(each)]
        else:
            return
        log, frame = self.log, sys._getframe(2)
        if frame.f_code is _SCALING_THE_LOSS and function.is_arithmetic:
            log.alias(result, log.value_of(args[0]))
            for listener in self._listeners:
                listener.on_scaler(frame.f_locals["self"])
            return
        if function.is_alias and args:
            log.alias(result, log.value_of(args[0]))
            return
        arguments = (*args, *kwargs.values()) if kwargs else args
        operands = log.operands_in(function, arguments) if results else []
        if _gives_data(function, operands):
            return
        frames = self._frames(frame)
        for each in results:
            is_view = function.is_move and each._is_view()
            value = log.add(each, function, operands, frames, not is_view)
            if function.takes_labels and len(args) > 1 and not args[1].is_floating_point():
                value.ignored_label = kwargs.get("ignore_index", -100)
        if function.compares_with_target and len(args) > 1 and args[0].requires_grad:
            for listener in self._listeners:
                listener.on_loss_function(function.name, args[0], args[1], log.value_of(args[0]))
        if results and results[-1].requires_grad and (function.is_singular or function.hides):
            earlier = [each.grad_fn for each in arguments if isinstance(each, _Tensor)]
            self._watch_gradient(value, results[-1], earlier, arguments)

    def _note_property(self, name: str, tensor: Any, result: Any) -> None:
        function = FUNCTIONS[name]
        with contextlib.suppress(Exception):
            if function is not None and function.is_alias:
                self.log.alias(result, self.log.value_of(tensor))

    def _run_in_place(self, function: Function, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """What the op overwrites is read first."""
        log, target = self.log, kwargs.get("out")
        if target is None and args:
            target = args[0]
        arguments = (*args, *(each for key, each in kwargs.items() if key != "out"))
        operands = None
        try:
            if (
                type(target) is _Tensor
                and _is_noted(target)
                and not _is_state(log.value_of(target))
            ):
                operands = log.operands_in(function, arguments)
                base = target._base
                before = log.value_of(target) if base is None else log.value_of(base)
                earlier = [each.grad_fn for each in arguments if isinstance(each, _Tensor)]
                log.read_before_overwriting(before)
                if not function.is_write and operands and isinstance(operands[0], Value):
                    log.read_now([operands[0]])
        except Exception as error:
            operands = None
            self._warn(error)
        result = func(*args, **kwargs)
        if operands is None:
            return result
        try:
            value = log.add(target, function, operands, self._frames(sys._getframe(2)), False)
            if base is not None:
                log.add_write(base, before, value)
            if target.requires_grad and (function.is_singular or function.hides):
                self._watch_gradient(value, target, earlier, arguments)
        except Exception as error:
            self._warn(error)
        return result

    def _run_backward(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if stack.is_in_backward():  # As for a reentrant checkpoint.
            return func(*args, **kwargs)
        try:
            for loss in args[0] if isinstance(args[0], tuple | list) else args[:1]:
                if isinstance(loss, _Tensor) and loss.numel() == 1:
                    value = self.log.value_of(loss)
                    for listener in self._listeners:
                        listener.on_loss(loss, value)
        except Exception as error:
            self._warn(error)
        self.inspected.clear()
        self.log.clear()
        self._is_past_backward, self.log.is_in_model = False, True
        try:
            return func(*args, **kwargs)
        finally:
            self._is_past_backward, self.log.is_in_model = True, False

    def _watch_gradient(
        self, value: Value, result: Any, earlier: list[Any], arguments: Sequence[Any]
    ) -> None:
        function, operands = value.function, value.operands
        assert function is not None
        assert operands is not None
        if function.is_singular:
            if can_be_singular(function.name, operands):
                Derivative(self.log, value, self._ask).hook(result.grad_fn, earlier)
            return
        if function.is_move and not any(map(_is_boolean, arguments)):
            return
        for operand in operands:
            if isinstance(operand, Value) and any(
                each.function is not None and _multiplies_by_a_tensor(each)
                for each in self.log.pending_ancestors(operand, _MOST_SEARCHED_FOR_HIDDEN)
            ):
                self._probe(operand, value.frames, hidden_by=function.name)

    def _probe(self, value: Value, key: object, hidden_by: str = "") -> None:
        """Of a value that gets no record, and that may spoil gradients."""
        reading = value.reading or (None if value.tensor is None else examine([value.tensor])[0])
        if search := self.log.search(value, reading, key):
            search.hidden_by = hidden_by
            self._ask(search)

    def _hook_custom_function(self, node: Any) -> None:
        """Its `backward` is Python, whose ops are noted as those of a forward pass are."""
        if not isinstance(node, BackwardCFunction) or "healthpill.ops" in node.metadata:
            return
        owner = node._forward_cls
        if not owner.__module__.startswith("torch.") or owner.__name__ == "CheckpointFunction":
            node.metadata["healthpill.ops"] = True
            node.register_prehook(self._before_custom_backward)
            node.register_hook(functools.partial(self._after_custom_backward, owner.__qualname__))

    @compiled.never_compiled
    def _before_custom_backward(self, given: Any) -> None:
        # Autograd restores the stack after each node.
        if self._is_noting:
            torch._C._push_on_torch_function_stack(self)

    @compiled.never_compiled
    def _after_custom_backward(self, name: str, results: Sequence[Any], given: Any) -> None:
        with torch._C.DisableTorchFunction():
            try:
                for index, result in enumerate(results if self._is_noting else ()):
                    if type(result) is _Tensor and self.log.value_of(result).function is not None:
                        self._probe(self.log.value_of(result), (name, index))
            except Exception as error:
                self._warn(error)

    def _frames(self, frame: FrameType) -> tuple[Line, ...]:
        return source.lines_of_op(frame, self.caller)

    def _ask(self, inquiry: Inquiry) -> None:
        for listener in self._listeners:
            listener.ask_of_gradient(inquiry)

    def _warn(self, error: Exception) -> None:
        for listener in self._listeners:
            listener.recorder.warn_once("ops", f"cannot note an op: {error!r}")

    @contextlib.contextmanager
    def _stepping_aside(self) -> Iterator[None]:
        has_left = self._is_on_stack and self.is_here and stack.place(self, False)
        try:
            yield
        finally:
            if has_left:
                stack.place(self, True)

    def _disown(self) -> None:
        self._listeners.clear()
        self._thread = threading.get_ident()
        self.update()


def _has_target(kwargs: Any) -> bool:
    return bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def _is_noted(tensor: Any) -> bool:
    return bool(
        (tensor.is_floating_point() or tensor.is_complex())
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def _gives_data(function: Function, operands: list[Value | float]) -> bool:
    """Whether its result is as good as a tensor from outside, as a DataLoader's work is."""
    for each in operands:
        if not isinstance(each, Value):
            if not math.isfinite(each):
                return False
        elif not (function.is_move and each.function is None and each.kind is OperandKind.DATA):
            return False
    return "empty" not in function.name


def _is_state(value: Value) -> bool:
    """A parameter or a buffer, as an average of weights updates them in place."""
    return value.function is None and (value.has_gradient or value.kind is OperandKind.BUFFER)


def _is_boolean(argument: Any) -> bool:
    return isinstance(argument, _Tensor) and argument.dtype is torch.bool


def _multiplies_by_a_tensor(value: Value) -> bool:
    assert value.function is not None
    is_by_number = value.function.name == "mul" and not all(
        isinstance(each, Value) for each in value.operands or ()
    )
    return value.function.carries and value.has_gradient and not is_by_number


_of_thread = threading.local()


def for_this_thread() -> Ops:
    if not hasattr(_of_thread, "ops"):
        _of_thread.ops = Ops()
    ops: Ops = _of_thread.ops
    return ops


def _disown_in_child() -> None:
    if hasattr(_of_thread, "ops"):
        _of_thread.ops._disown()


os.register_at_fork(after_in_child=_disown_in_child)
