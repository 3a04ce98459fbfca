"""The values that ops computed, and the search among them for the op that went wrong."""

import enum
import math
from collections.abc import Sequence
from typing import Any

from healthpill._arrays import read_number
from healthpill._native import Reading
from healthpill._records import NAN, NEG_INF, POS_INF, Cause, Line, Operand, OperandKind
from healthpill._torch.ops.functions import Function

_FLIPS_SIGN = ("neg", "sub", "mul", "div")
_OUTSIDE = (OperandKind.DATA, OperandKind.BUFFER)


class State(enum.Enum):
    UNKNOWN = enum.auto()
    FINITE = enum.auto()
    MASK = enum.auto()  # It has infinities that the program put there.
    BAD = enum.auto()
    REPORTED = enum.auto()  # Bad since a watched tensor was, whose own record tells the rest.


class Value:
    """What a tensor held between two writes. Views that show all of it share it."""

    # Most values keep these, which are set here to save the time of setting them for each op.
    reading: Reading | None = None
    name = ""  # Of a watched tensor, a parameter or a buffer.
    kind = OperandKind.COMPUTED
    ignored_label: int | None = None
    users = 0  # Values that have this operand, and that no search has taken yet.
    held_bytes = 0
    taken_by = 0  # The number of the latest search that took it.
    state = State.UNKNOWN
    cause: Cause | None = None
    reaches_gradients = False  # Whether it would spoil them, even if the loss never saw it.
    labels: Sequence[Operand] = ()  # Of a loss.

    def __init__(
        self,
        number: int,
        function: Function | None,
        operands: "list[Value | float] | None",
        frames: tuple[Line, ...],
        has_gradient: bool,
    ) -> None:
        self.number = number  # In the order of execution.
        self.function = function
        self.operands = operands  # None if they were never seen, or have been let go.
        self.frames = frames
        self.has_gradient = has_gradient
        self.tensor: Any = None  # While it may yet be read.
        self.version = 0

    def describe_operands(self) -> list[Operand]:
        operands = list(map(_operand, self.operands or ()))
        if self.function and self.function.takes_labels and self.ignored_label is not None:
            self.labels = (
                operands[1]._replace(name="labels", kind=OperandKind.LABELS),
                _constant(self.ignored_label)._replace(
                    name="ignore_index", kind=OperandKind.IGNORED_LABEL
                ),
            )
            operands[1:2] = self.labels
        return operands


class Search:
    """Finds what spoiled one tensor, if that has a kind of value that it did not have last time."""

    def __init__(
        self,
        root: Value,
        readings: Sequence[tuple[Value, Reading | None]],
        usual: dict[Any, int],
        key: object,
    ) -> None:
        """`readings` are those of the root's ancestors, with None for one that is read already.
        `usual` has, under `key`, the kinds that the tensor had when it was last seen."""
        self.is_reported = False  # Whether the tensor gets a record.
        self.hidden_by = ""
        self._root = root
        self._readings = readings
        self._usual, self._key = usual, key
        self._usual_kinds = usual.get(key, 0)
        self._cause: Cause | None = None

    def is_ready(self) -> bool:
        readings = (own or value.reading for value, own in self._readings)
        return all(reading is None or reading.kinds is not None for reading in readings)

    def conclude(self) -> Cause | None:
        readings, self._readings = self._readings, ()
        if not readings:  # Another watcher has asked before.
            return self._cause
        kinds = _kinds_of(self._root) or 0
        self._usual[self._key] = kinds
        if kinds & ~self._usual_kinds:
            for value, reading in sorted(readings, key=lambda pair: pair[0].number):
                value.reading = reading or value.reading
                if value.state is State.UNKNOWN:
                    _judge(value)
            self._cause = self._cause_of_root()
        for value, _ in readings:
            value.operands = None
        return self._cause

    def _cause_of_root(self) -> Cause | None:
        root, cause = self._root, self._root.cause
        assert root.reading is not None
        if self.hidden_by:
            if cause is None or root.state is not State.BAD or not root.reaches_gradients:
                return None
            return cause._replace(hidden_by=self.hidden_by)
        if root.state is State.MASK:
            return cause if not root.reading.shape and "loss" in str(self._key).lower() else None
        if root.state is not State.BAD:
            return None
        if self.is_reported:
            root.state = State.REPORTED
        return cause or Cause("", None, rows=root.reading.rows)


def _judge(value: Value) -> None:
    """Its operands have been judged."""
    kinds, function = _kinds_of(value), value.function
    if kinds == 0:
        value.state = State.FINITE
        if function is not None and function.takes_labels:
            value.describe_operands()
        return
    if function is None or value.operands is None:
        if kinds is not None:
            value.state = State.MASK if kinds == NEG_INF else State.BAD
        return
    operands = [each for each in value.operands if isinstance(each, Value)]
    constants = [each for each in value.operands if not isinstance(each, Value)]
    spoiled = [each for each in operands if each.state in (State.BAD, State.REPORTED)]
    if kinds is None:
        # What was overwritten before it was read is known only if its op computes nothing.
        if function.is_move and spoiled:
            _inherit(value, spoiled, 0)
        elif function.is_move and any(map(math.isnan, constants)):
            value.state = State.BAD
    elif spoiled:
        _inherit(value, spoiled, kinds)
    elif any(map(math.isnan, constants)):
        value.state, value.cause = State.BAD, _blame(value)
    elif any(each.state is State.UNKNOWN for each in operands):
        value.state = State.MASK if kinds == NEG_INF else State.BAD
    else:
        _judge_by_masks(value, [each for each in operands if each.state is State.MASK], constants)
    value.reaches_gradients |= function.carries and value.has_gradient


def _inherit(value: Value, spoiled: list[Value], kinds: int) -> None:
    """From the operand that turned bad first, or of a NaN, from the first that had one."""
    assert value.function is not None
    first = min(spoiled, key=lambda each: (not (_kinds_of(each) or 0) & kinds & NAN, each.number))
    value.state, value.cause = first.state, first.cause
    value.reaches_gradients = first.reaches_gradients
    if first.kind not in _OUTSIDE or first.state is State.REPORTED:
        return
    if value.function.is_move:
        value.kind, value.name = first.kind, value.name or first.name
    else:
        value.cause = _blame(value, first)


def _judge_by_masks(value: Value, masks: list[Value], constants: list[float]) -> None:
    assert value.function is not None
    kinds, given = _kinds_of(value) or 0, 0
    for mask in masks:
        given |= _kinds_of(mask) or 0
    for constant in filter(math.isinf, constants):
        given |= NEG_INF if constant < 0 else POS_INF
    if masks and not kinds & ~given:
        value.state, value.cause = State.MASK, masks[0].cause or _blame(value)
        return
    is_flipped = value.function.name in _FLIPS_SIGN and not kinds & NAN
    value.state = State.MASK if given and (is_flipped or not kinds & ~given) else State.BAD
    value.cause = _blame(value)


def _blame(value: Value, first_bad: Value | None = None) -> Cause:
    assert value.function is not None
    operands = value.describe_operands()
    # A loss may be summed over no labels, and then divided by their number.
    if value.operands and isinstance(numerator := value.operands[0], Value):
        operands += numerator.labels
    reading = (first_bad or value).reading
    rows = reading.rows if reading else ()
    return Cause(value.function.name, value.reading, operands, value.frames, rows)


def _kinds_of(value: Value) -> int | None:
    return None if value.reading is None else value.reading.kinds


def _operand(operand: Value | float) -> Operand:
    if not isinstance(operand, Value):
        return _constant(operand)
    if operand.name or operand.function is None:
        name = operand.name or "a tensor from outside"
    else:
        name = f"the result of {operand.function.name}"
    return Operand(name, operand.reading, operand.kind)


def _constant(number: float) -> Operand:
    return Operand(f"the number {number}", read_number(number), OperandKind.CONSTANT)
