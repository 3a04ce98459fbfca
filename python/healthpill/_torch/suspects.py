"""A call of an op or a block that may have failed, with its tensors taken out."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from healthpill._replay import context, pickling
from healthpill._replay.file import Unit
from healthpill._replay.pickling import Call, Slot
from healthpill._torch import compat, names
from healthpill._torch.copies import Copies, bytes_to_copy


class UnsavedError(Exception):
    """Its message says why, and follows "was not saved: "."""


def too_large(needed: int) -> UnsavedError:
    return UnsavedError(f"it needs --save_bytes {-(-needed // 2**20)}MiB")


def weights_of(module: Any) -> list[tuple[Any, str, Any]]:
    """Each parameter, buffer and other tensor, after the module that has it and its key there."""
    return [
        (each, key, tensor)
        for each in module.modules()
        for table in (compat.parameters_in(each), compat.buffers_in(each), vars(each))
        for key, tensor in table.items()
        if isinstance(tensor, torch.Tensor)
    ]


class _Module:
    """Stands for a module, which must not be kept alive."""

    def __init__(self, module: Any, slot_of: Callable[[Any], Slot]) -> None:
        self.reference = weakref.ref(module)
        self.was_training = module.training
        self.slots = {(id(each), key): slot_of(tensor) for each, key, tensor in weights_of(module)}


class Suspect:
    def __init__(self, offer: tuple[Any, ...], block_name: str) -> None:
        function, op, arguments, gradients, settings, lacks_cache = offer
        self.is_block = op is None
        self.name: str = op[0] if op else block_name
        self.line: int = op[1] if op else 0
        self.is_backward = gradients is not None
        self.tensors: list[Any] = []  # Until they are copied.
        self.unsaved: UnsavedError | None = None
        self._context = settings or context.PLAIN
        self._doubts = ["it lacks its cache of keys and values"] if lacks_cache else []
        self._slots: dict[int, Slot] = {}  # By a tensor's id.
        self._copies: tuple[Copies, list[int]] | None = None
        try:
            if arguments is None:
                raise UnsavedError("an input had been overwritten or freed")
            args, kwargs = arguments
            self._call = self._take_out(Call(function, args, kwargs, gradients))
        except UnsavedError as error:
            self.unsaved = error.with_traceback(None)
            self.tensors = []

    def size(self, gate: Any) -> int:
        return sum(bytes_to_copy(each, gate) for each in self.tensors)

    def note_copies(self, copies: Copies, indices: list[int]) -> None:
        self._copies = copies, indices

    def to_unit(self, most_bytes: int) -> Unit | None:
        """None if a GPU has found nothing wrong here, or it was only given bad values. Raises
        UnsavedError."""
        if self.unsaved or self._copies is None:
            raise self.unsaved or UnsavedError("other tensors had taken up save_bytes")
        copies, indices = self._copies
        if copies.refusal:
            raise UnsavedError(f"its tensors could not be copied, since {copies.refusal}")
        if (copied := copies.take()) is None:
            return None
        tensors = [copied[each] for each in indices]
        if self._was_given_bad_values(tensors):
            return None
        devices = [copies.devices[each] for each in indices]
        slots: dict[int, Slot] = {}  # By the id of a tensor that the call refers to now.
        call = _map(self._call, lambda value: self._put_back(value, slots))

        def substitute(tensor: Any) -> Slot:
            """For one that is in no module, such as a global table. Training goes on meanwhile, and
            FSDP may free a weight's memory under any view of it."""
            if id(tensor) not in slots:
                if tensor.requires_grad or compat.base_of(tensor) is not None:
                    raise UnsavedError("it refers to a weight or a view that lies outside it")
                if _bytes_of(tensors) + tensor.nbytes > most_bytes:
                    raise too_large(_bytes_of(tensors) + tensor.nbytes)
                slots[id(tensor)] = Slot(len(tensors), tensor)
                tensors.append(compat.inner_of(tensor).detach().to("cpu", copy=True))
                devices.append(str(tensor.device))
            return slots[id(tensor)]

        try:
            data, lacks_hooks = pickling.dumps(call, substitute, most_bytes)
        except UnsavedError:
            raise
        except OverflowError:
            raise UnsavedError("with its code, it needs --save_bytes to be larger") from None
        except Exception as error:
            raise UnsavedError(f"it cannot be pickled: {error}") from None
        if lacks_hooks:
            self._doubts.append("it lacks one of its hooks")
        doubts = list(dict.fromkeys(self._doubts))
        return Unit(
            self.name,
            self.is_block,
            self.is_backward,
            data,
            tensors,
            devices,
            self._context,
            doubts,
        )

    def _was_given_bad_values(self, tensors: list[Any]) -> bool:
        """A block's -Inf may be a mask, and an op may be the first to make a NaN of any Inf."""
        gradients = {each.key[0] for each in self._call.gradients or () if each is not None}
        for index, tensor in enumerate(tensors):
            values = tensor.float() if tensor.itemsize == 1 else tensor
            if not tensor.is_floating_point() or values.isfinite().all():
                continue
            if index in gradients or values.isnan().any():
                return True
            if self.is_block and values.isposinf().any():
                return True
        return False

    def _take_out(self, call: Call) -> Any:
        def replace(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return self._slot_of(value)
            if isinstance(value, torch.nn.Module):
                return _Module(value, self._slot_of)
            return value

        return _map(call, replace)

    def _slot_of(self, tensor: Any) -> Slot:
        if (slot := self._slots.get(id(tensor))) is None:
            inner = compat.inner_of(tensor)
            if hasattr(tensor, "placements"):
                self._doubts.append("it has only this rank's shards")
            is_plain = type(inner) in (torch.Tensor, torch.nn.Parameter) and not inner.is_nested
            if not is_plain or inner.layout is not torch.strided or inner.is_meta:
                raise UnsavedError("it has a tensor that is sparse, nested or of a subclass")
            if inner.numel() and not inner.untyped_storage().nbytes():
                raise UnsavedError("a weight had been freed")
            slot = self._slots[id(tensor)] = Slot(len(self.tensors), tensor)
            self.tensors.append(inner)
        return slot

    def _put_back(self, value: Any, slots: dict[int, Slot]) -> Any:
        if not isinstance(value, _Module):
            return value
        if (module := value.reference()) is None:
            raise UnsavedError("the model had been freed")
        if module.training != value.was_training:
            self._doubts.append("it was saved after a switch between train() and eval()")
        for each, key, tensor in weights_of(module):
            if slot := value.slots.get((id(each), key)):
                slots[id(tensor)] = slot
        return module


def name_of_block(module: Any) -> str:
    return str(getattr(getattr(names.unwrap(module), "_healthpill", None), "name", ""))


def _bytes_of(tensors: list[Any]) -> int:
    return sum(each.untyped_storage().nbytes() for each in tensors)


def _map(value: Any, replace: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind in (tuple, list):
        return kind(_map(each, replace) for each in value)
    if kind is dict:
        return {key: _map(each, replace) for key, each in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*(_map(each, replace) for each in value))
    return replace(value)
