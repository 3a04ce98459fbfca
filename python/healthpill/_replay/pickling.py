"""Turns a call into bytes and back, without its tensors and without what ties it to its job.

What can be imported is pickled by name, and what the program's main file defines by value.
"""

import collections
import contextlib
import functools
import importlib
import io
import marshal
import pickle
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import torch

from healthpill._torch import compat, names

_MOST_BYTES_IN_A_HOOK = 1 << 20
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
# Their hooks and attributes on a module serve a job with many ranks, or only observe.
_JOBS_PACKAGES = ("healthpill", "torch.distributed", "deepspeed", "megatron", "accelerate")


class Call(NamedTuple):
    function: Any  # Or a module.
    args: Any
    kwargs: dict[str, Any]
    gradients: list[Any] | None  # Of its outputs, if it is the backward pass that failed.


class Slot:
    """Stands for one of a unit's tensors."""

    __slots__ = ("key",)

    def __init__(self, index: int, tensor: Any) -> None:
        self.key = index, tensor.requires_grad, isinstance(tensor, torch.nn.Parameter)


def dumps(call: Call, substitute: Callable[[Any], Any], most_bytes: int) -> tuple[bytes, bool]:
    """Also says whether a hook had to be left out of it. `substitute` gives the slot for each
    tensor that is still in the call. Raises OverflowError past `most_bytes`."""
    pickler = _Pickler(file := _BoundedFile(most_bytes), substitute)
    # A compiled block's arguments are taken before its hooks run, and another's after.
    if not getattr(call.function, compat.COMPILED_CALL, None):
        hooks = getattr(call.function, compat.FORWARD_PRE_HOOKS, {}).values()
        pickler.applied_hooks = [each for each in hooks if not _sets_weights(each)]
    pickler.dump(call)
    return file.getvalue(), pickler.lacks_hooks


def loads(data: bytes, tensor_of: Callable[[int, bool, bool], Any]) -> Call:
    """This runs the user's code. `tensor_of` gets a slot's key."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return tensor_of(*key)

    call: Call = Unpickler(io.BytesIO(data)).load()
    return call


class _BoundedFile(io.BytesIO):
    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self._most_bytes = most_bytes

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self._most_bytes:
            raise OverflowError
        return super().write(data)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, substitute: Callable[[Any], Any]) -> None:
        super().__init__(file)
        self.lacks_hooks = False
        self.applied_hooks: list[Any] = []
        self._substitute = substitute

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = self._substitute(value)
        return value.key if isinstance(value, Slot) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop its file's name.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, compat.OptimizedModule):
            return _compile, (names.unwrap(value), compat.compile_settings_of(value))
        if isinstance(value, torch.nn.Module):
            return _reduce_module(value, self._keeps_hook)
        if isinstance(value, (*compat.OPS, compat.CustomOp)):
            return _reduce_op(value)
        if isinstance(value, _FUNCTIONS):
            if name := torch.overrides.resolve_name(value):
                return _find, (name,)
            if original := compat.uncompiled(value):
                return _compile, (original, compat.compile_settings_of(value))
        return super().reducer_override(value)

    def _keeps_hook(self, hook: Any) -> bool:
        if _is_of_job(hook):
            return False
        if hook in self.applied_hooks:
            self.lacks_hooks = True
            return False
        try:
            _TrialPickler(_BoundedFile(_MOST_BYTES_IN_A_HOOK)).dump(hook)
        except Exception:
            self.lacks_hooks = True
            return False
        return True


class _TrialPickler(cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        return 0 if isinstance(value, torch.Tensor | torch.nn.Module) else None


def _reduce_module(module: Any, keeps_hook: Callable[[Any], bool]) -> Any:
    kinds = (each for each in type(module).__mro__ if not hasattr(each, "unshard"))  # Not FSDP's.
    state = {
        key: value
        for key, value in module.__getstate__().items()
        if not _is_of_job(value) and not str(key).startswith(compat.FSDP_STATE)
    }
    for table in compat.CALL_HOOK_TABLES:
        kept = ((key, each) for key, each in state[table].items() if keeps_hook(each))
        state[table] = collections.OrderedDict(kept)
    state |= {table: collections.OrderedDict() for table in compat.STATE_DICT_HOOK_TABLES}
    state[compat.PARAMETERS] = dict(state[compat.PARAMETERS])  # ZeRO-3 has a class of its own.
    kind: Any = next(kinds)
    if kind.__reduce__ is not object.__reduce__:
        if isinstance(name := module.__reduce__(), str):
            return _global, (kind.__module__, name)
        twin: Any = object.__new__(kind)
        twin.__dict__.update(state)
        return twin.__reduce__()
    compiled = vars(module).get(compat.COMPILED_CALL)
    settings = compiled and compat.compile_settings_of(compiled)
    return object.__new__, (kind,), (state, settings), None, None, _set_state


def _sets_weights(hook: Any) -> bool:
    """As those of weight_norm and of pruning do."""
    return type(hook).__module__.startswith("torch.nn.utils")


def _is_of_job(value: Any) -> bool:
    while isinstance(value, functools.partial):
        value = value.func
    if isinstance(value, torch.nn.Module):
        return False
    return str(getattr(value, "__module__", "")).startswith(_JOBS_PACKAGES) and callable(value)


def _set_state(module: Any, saved: tuple[dict[str, Any], dict[str, Any] | None]) -> None:
    state, settings = saved
    module.__setstate__(state)
    if settings:
        module.compile(**settings)


def _compile(function: Any, settings: dict[str, Any]) -> Any:
    return torch.compile(function, **settings)


def _global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _find(name: str) -> Any:
    return functools.reduce(getattr, name.split(".")[1:], torch)


def _reduce_op(op: Any) -> Any:
    """An op exists once whatever defines it has been imported."""
    name = compat.name_of_op(op)
    definition = compat.definition_of_op(name)
    home = definition.function.__module__ if definition else name.partition(".")[0]
    return _find_op, (name, home, definition if home == "__main__" else None)


def _find_op(name: str, home: str, definition: compat.OpDefinition | None) -> Any:
    with contextlib.suppress(AttributeError):
        return _find(f"torch.ops.{name}")
    if definition is None:
        importlib.import_module(home)
    else:
        compat.define_op(name, definition)
    return _find(f"torch.ops.{name}")
