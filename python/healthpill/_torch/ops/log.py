"""Holds the tensors of recent ops, until a watched tensor shows whether any is worth reading."""

import collections
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from healthpill._native import Reading
from healthpill._records import Line, OperandKind
from healthpill._torch.ops.functions import FUNCTIONS, Function
from healthpill._torch.ops.values import Search, Value
from healthpill._torch.tensors import examine, unwrapped, version_of

# Past these the oldest tensors are let go, though never the latest op's.
MOST_HELD_BYTES = 256 << 20
_MOST_HELD = 4096

_Tensor, _Parameter = torch.Tensor, torch.nn.Parameter
_in_functorch = torch._C._are_functorch_transforms_active
_VIEW, _WRITE = FUNCTIONS["__getitem__"], FUNCTIONS["__setitem__"]


class OpLog:
    """Call it with no torch function mode in force."""

    def __init__(self, on_custom_function: Callable[[Any], None]) -> None:
        """`on_custom_function` gets a grad_fn that none of the noted ops made."""
        self.is_in_model = False  # Or in a backward pass. A tensor from nowhere is then no data.
        self.names: dict[int, tuple[str, OperandKind]] = {}  # Of parameters and buffers, by id.
        self.usual: dict[Any, int] = {}  # The kinds of value that each tensor had when last seen.
        self._on_custom_function = on_custom_function
        self._numbers = itertools.count(1)
        self._table: dict[int, tuple[weakref.ref[Any], int, Value]] = {}  # By the tensor's id.
        self._prune_at = 2 * _MOST_HELD
        self._held: collections.deque[Value] = collections.deque()  # Some have been let go.
        self._held_bytes = 0

    def clear(self) -> None:
        for value in self._held:
            value.tensor = None
        self._held.clear()
        self._table.clear()
        self._held_bytes = 0

    def value_of(self, tensor: Any) -> Value:
        entry = self._table.get(id(tensor))
        if entry is None or entry[0]() is None:  # While a tensor lives, no other has its id.
            return self._from_outside(tensor)
        value = entry[2]
        if entry[1] != version_of(tensor):
            return self._after_unseen_write(tensor)
        if not value.has_gradient and tensor.requires_grad:
            value.has_gradient = True
            self._on_custom_function(tensor.grad_fn)
        if value.tensor is None and value.reading is None:
            self._hold(value, tensor)
        return value

    def operands_in(self, function: Function, arguments: Iterable[Any]) -> list[Value | float]:
        operands: list[Value | float] = []
        for argument in arguments:
            kind = type(argument)
            if isinstance(argument, _Tensor):
                operands.append(self.value_of(argument))
            elif kind is list or kind is tuple:
                operands += [self.value_of(each) for each in argument if isinstance(each, _Tensor)]
            elif kind is float or (function.is_arithmetic and hasattr(kind, "__float__")):
                operands.append(float(argument))
        return operands[::-1] if function.is_swapped else operands

    def add(
        self,
        tensor: Any,
        function: Function | None,
        operands: list[Value | float],
        frames: tuple[Line, ...],
        is_new_memory: bool = True,
    ) -> Value:
        value = Value(next(self._numbers), function, operands, frames, tensor.requires_grad)
        for operand in operands:
            if type(operand) is Value:
                operand.users += 1
        self._hold(value, tensor, is_new_memory)
        self.alias(tensor, value)
        return value

    def alias(self, tensor: Any, value: Value) -> None:
        self._table[id(tensor)] = (weakref.ref(tensor), version_of(tensor), value)
        if len(self._table) > self._prune_at:
            self._table = {key: each for key, each in self._table.items() if each[0]() is not None}
            self._prune_at = 2 * max(_MOST_HELD, len(self._table))

    def add_write(self, base: Any, before: Value, view: Value) -> None:
        """An op in place on a view has changed its base too."""
        self.add(base, _WRITE, [before, view], view.frames, is_new_memory=False)

    def read_before_overwriting(self, value: Value) -> None:
        """A loop may fill a large tensor piece by piece, so of a write only the piece is read."""
        if value.function is None:
            return
        pieces = (each for each in (value.operands or ())[1:] if type(each) is Value)
        in_place = [each for each in pieces if each.function is not None and not each.held_bytes]
        self.read_now(in_place if value.function.is_write else [value])

    def read_now(self, values: Iterable[Value]) -> None:
        """For what is about to be overwritten or let go."""
        unread = [value for value in values if self._is_readable(value)]
        for value, reading in zip(unread, examine([each.tensor for each in unread]), strict=True):
            value.reading = reading
            self._let_go(value)

    def search(self, value: Value, reading: Reading | None, key: object) -> Search | None:
        """Takes the ops that led to a watched tensor, and lets go of their tensors. None if it is
        known already that nothing new has turned bad."""
        kinds = 0 if reading is None else reading.kinds
        usual = self.usual.get(key, 0)
        values = self._take(value)
        search = None
        if kinds is None or kinds & ~usual:
            search = Search(value, self._read_if_bad(values, reading, usual), self.usual, key)
        elif kinds != usual:
            self.usual[key] = kinds
        value.reading = reading or value.reading
        for each in values:
            if search is None and each.taken_by == value.taken_by:
                each.operands = None
            if each.users <= 0 or each.reading is not None:
                self._let_go(each)
        return search

    def pending_ancestors(self, value: Value, most: int) -> list[Value]:
        found = [value]
        for each in found:
            if not each.taken_by and len(found) < most:
                found += (operand for operand in each.operands or () if type(operand) is Value)
        return [each for each in found if not each.taken_by]

    def _take(self, root: Value) -> list[Value]:
        """The root and its ancestors, as far as those that an earlier search took."""
        number = next(self._numbers)
        values = {root: None}
        pending = [] if root.taken_by else [root]
        root.taken_by = root.taken_by or number
        while pending:
            for operand in pending.pop().operands or ():
                if type(operand) is Value:
                    operand.users -= 1
                    values[operand] = None
                    if not operand.taken_by:
                        operand.taken_by = number
                        pending.append(operand)
        return list(values)

    def _read_if_bad(
        self, values: list[Value], gate: Reading | None, usual: int
    ) -> list[tuple[Value, Reading | None]]:
        unread = [value for value in values if self._is_readable(value)]
        if gate is not None and gate.device != "cpu":
            unread = [value for value in unread if value is not values[0]]
            # A module that is one op on watched tensors is worth no launch: its record tells all.
            if all(type(value.tensor) is _Parameter for value in unread):
                unread = []
        readings = examine([value.tensor for value in unread], gate, usual) if unread else []
        own = dict(zip(unread, readings, strict=True))
        return [(value, own.get(value)) for value in values]

    def _from_outside(self, tensor: Any) -> Value:
        # Not in the table: a weak reference to a parameter would break torch.utils.swap_tensors.
        has_gradient = tensor.requires_grad
        value = Value(0, None, None, (), has_gradient)
        if known := self.names.get(id(tensor)):
            value.name, value.kind = known
        elif has_gradient and tensor.grad_fn is not None:
            self._on_custom_function(tensor.grad_fn)
        elif type(tensor) is _Tensor and not self.is_in_model:
            value.kind = OperandKind.DATA
        if type(tensor) is _Parameter:
            value.tensor, value.version = tensor, version_of(tensor)
        elif type(tensor) is _Tensor and tensor.layout is torch.strided:
            self._hold(value, tensor, is_new_memory=not known)
        return value

    def _after_unseen_write(self, tensor: Any) -> Value:
        base = tensor._base
        if base is None or id(base) not in self._table:
            return self._from_outside(tensor)
        return self.add(tensor, _VIEW, [self.value_of(base)], (), is_new_memory=False)

    def _hold(self, value: Value, tensor: Any, is_new_memory: bool = True) -> None:
        if self._held_bytes > MOST_HELD_BYTES or len(self._held) > _MOST_HELD:
            self._make_room()
        if _in_functorch():
            tensor = unwrapped(tensor)
        elif value.has_gradient:
            tensor = tensor.detach()  # Or else it would keep autograd's graph alive.
        value.tensor, value.version = tensor, version_of(tensor)
        if is_new_memory:
            value.held_bytes = tensor.nbytes
            self._held_bytes += value.held_bytes
        self._held.append(value)

    def _let_go(self, value: Value) -> None:
        if value.tensor is not None:
            self._held_bytes -= value.held_bytes
            value.tensor, value.held_bytes = None, 0

    def _make_room(self) -> None:
        """The model's own values are read as they go, which costs what watching them would."""
        while self._held and (self._held_bytes > MOST_HELD_BYTES or len(self._held) > _MOST_HELD):
            value = self._held.popleft()
            if value.function is not None and (value.has_gradient or self.is_in_model):
                self.read_now([value])
            elif not value.taken_by:
                value.operands = None
            self._let_go(value)

    @staticmethod
    def _is_readable(value: Value) -> bool:
        tensor = value.tensor
        return tensor is not None and value.reading is None and version_of(tensor) == value.version
