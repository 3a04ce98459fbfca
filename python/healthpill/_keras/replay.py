"""Finds the op that made a layer's result non-finite, by running the layer's ops again.

The step hands over only what those ops start from. Reading their results in the step itself would
keep them in memory and stop TensorFlow from fusing them, which changes the last bits.
"""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from healthpill._arrays import read
from healthpill._keras import sources
from healthpill._keras.names import DATA
from healthpill._records import NAN, NEG_INF, NO_LINE, POS_INF, Cause, Line, Operand, OperandKind

_INF = NEG_INF | POS_INF

_MOST_OPS = 256  # For one tensor. The nearest are kept.
_MOST_ROWS = 7  # As in kernels/rows.h.

VALUELESS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
PLUMBING = (
    *("Const", "Placeholder", "ReadVariableOp", "Identity", "IdentityN", "StopGradient"),
    *("Reshape", "ExpandDims", "Squeeze", "Transpose", "EnsureShape"),
)
_MAY_FLIP_SIGNS = ("Neg", "Sub", "Mul")


class _Op(NamedTuple):
    """Values are numbered: first the starts, then each op's outputs."""

    type: str
    attributes: dict[str, Any]
    inputs: list[int]
    dtypes: list[Any]  # Of its outputs.
    line: Line


class _Value(NamedTuple):
    operand: Operand
    kinds: int
    # Neither is set for a finite value or a mask.
    cause: Cause | None = None
    came_in_bad: bool = False


def plan(tensor: Any, name_of: Callable[[Any], str | None]) -> tuple["Replay", list[Any]] | None:
    """The replay of the ops since the last named tensors, and the tensors that it starts from."""
    ops: dict[Any, None] = {}
    pending = collections.deque([tensor])
    while pending and len(ops) < _MOST_OPS:
        each = pending.popleft()
        if name_of(each) is None and _can_replay(each) and each.op not in ops:
            ops[each.op] = None
            pending += each.op.inputs
    if all(op.type in PLUMBING for op in ops):
        return None

    in_order = sorted(ops, key=lambda op: op._id)
    taken = {each.ref(): each for op in in_order for each in op.inputs}
    starts = [each for each in taken.values() if each.op not in ops]
    values = starts + [each for op in in_order for each in op.outputs]
    numbers = {each.ref(): number for number, each in enumerate(values)}
    copies = [_copy(op, [numbers[each.ref()] for each in op.inputs]) for op in in_order]
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in starts]
    return Replay(copies, specs, list(map(name_of, starts)), numbers[tensor.ref()]), starts


class Replay:
    """Refers to neither the model nor its graph."""

    def __init__(
        self, ops: list[_Op], specs: list[Any], names: list[str | None], result: int
    ) -> None:
        self._ops = ops
        self._specs = specs
        self._names = names
        self._result = result
        self._last_kinds = 0

    def is_due(self, kinds: int) -> bool:
        """Notes a sighting of the result, and says whether that has a kind that the last lacked."""
        before, self._last_kinds = self._last_kinds, kinds
        return bool(kinds & ~before)

    def only_spreads(self, starts: Sequence[Any]) -> bool:
        """Whether a layer or a weight gave it a NaN. In data, a NaN may mark a missing value."""
        return any(
            name and name.partition("/")[0] not in DATA and (read(start).kinds or 0) & NAN
            for name, start in zip(self._names, starts, strict=True)
        )

    def find_cause(self, starts: Sequence[Any]) -> Cause | None:
        """Follows bad values forward, so one that a later op absorbs is not blamed."""
        values = [_start(name, start) for name, start in zip(self._names, starts, strict=True)]
        results = self._function(*map(tf.convert_to_tensor, starts))
        for op, outputs in zip(self._ops, results, strict=True):
            inputs = [values[number] for number in op.inputs]
            values += [_judge(op, inputs, output) for output in outputs]
        return values[self._result].cause

    @functools.cached_property
    def _function(self) -> Any:
        def run(*starts: Any) -> list[Any]:
            graph = tf.compat.v1.get_default_graph()
            values, results = list(starts), []
            for op in self._ops:
                inputs = [values[number] for number in op.inputs]
                outputs = graph.create_op(op.type, inputs, op.dtypes, attrs=op.attributes).outputs
                values += outputs
                results.append(list(outputs))
            return results

        return tf.function(run, autograph=False).get_concrete_function(*self._specs)


def line_of(op: Any) -> Line:
    return sources.innermost((frame.filename, frame.lineno) for frame in op.traceback or ())


def _can_replay(tensor: Any) -> bool:
    """Whether its op gives the same again, from numbers that can be handed to Python."""
    if not tf.is_symbolic_tensor(tensor):
        return False
    op = tensor.op
    if op.type == "Const":
        return _is_plain(tensor.dtype)
    return (
        tensor.dtype.is_floating
        and len(op.inputs) > 0
        and op.type not in VALUELESS
        and not op.op_def.is_stateful
        and not any("func" in attribute.type for attribute in op.op_def.attr)
        and all(_is_plain(each.dtype) for each in (*op.inputs, *op.outputs))
    )


def _is_plain(dtype: Any) -> bool:
    return dtype.name in ("float16", "bfloat16", "float32", "float64", "int32", "int64", "bool")


def _copy(op: Any, inputs: list[int]) -> _Op:
    # An attribute with an underscore may name other ops of the graph.
    attributes = {key: value for key, value in op.node_def.attr.items() if key[0] != "_"}
    line = NO_LINE if op.type == "Const" else line_of(op)
    return _Op(op.type, attributes, inputs, [each.dtype for each in op.outputs], line)


def _start(name: str | None, array: Any) -> _Value:
    """A -Inf alone is taken for a mask."""
    reading = read(array)
    kinds = reading.kinds or 0
    operand = Operand(name or "a tensor", reading)
    return _Value(operand, kinds, came_in_bad=bool(kinds & ~NEG_INF))


def _judge(op: _Op, inputs: list[_Value], output: Any) -> _Value:
    reading = read(output)
    kinds = reading.kinds or 0
    if op.type == "Const":
        return _Value(Operand("a constant", reading, OperandKind.CONSTANT), kinds)
    is_moved = op.type in PLUMBING and op.type != "IdentityN"
    operand = inputs[0].operand._replace(reading=reading) if is_moved else Operand(op.type, reading)
    if not kinds:
        return _Value(operand, kinds)

    # An Inf can turn into a NaN, but a NaN never turns into an Inf.
    suspects = [each for each in inputs if kinds & NAN or each.kinds & _INF]
    if any(each.came_in_bad for each in suspects):
        return _Value(operand, kinds, came_in_bad=True)
    if earlier := next((each.cause for each in suspects if each.cause), None):
        return _Value(operand, kinds, earlier)

    masks = functools.reduce(operator.or_, (each.kinds for each in inputs)) & _INF
    if masks and op.type in _MAY_FLIP_SIGNS:
        masks = _INF
    if is_moved or not kinds & ~masks:
        return _Value(operand, kinds)
    operands = [each.operand for each in inputs]
    frames = [] if op.line == NO_LINE else [op.line]
    return _Value(operand, kinds, Cause(op.type, reading, operands, frames, _bad_rows(output)))


def _bad_rows(tensor: Any) -> list[int]:
    is_bad = ~np.isfinite(tensor.numpy())
    if is_bad.ndim == 0:
        return []
    rows = np.flatnonzero(is_bad.reshape(len(is_bad), -1).any(axis=1))
    return [int(row) for row in rows[:_MOST_ROWS]]
