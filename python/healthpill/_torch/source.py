"""Finds the line of the user's code that stands for a module."""

import dis
import functools
import inspect
import os
import sys
from types import CodeType, FrameType

import torch

from healthpill._torch.names import Place

Line = tuple[str, int]  # A file, and a line in it.

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


def line_of(place: Place) -> Line | None:
    """Where a module of the user's own returns, or else where the nearest such uses this one."""
    if code := _own_forward(type(place.module)):
        returns = _lines(code).get("return")
        return code.co_filename, returns[-1] if returns else code.co_firstlineno
    while place.parent is not None:
        code = _own_forward(type(place.parent.module))
        if code and (uses := _lines(code).get(place.attribute)):
            return code.co_filename, uses[0]
        place = place.parent
    return None


def calling_line() -> Line:
    """The innermost line on the stack that is neither PyTorch's nor ours."""
    frame: FrameType = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _own_forward(kind: type) -> CodeType | None:
    forward = inspect.unwrap(getattr(kind, "forward", len))
    code: CodeType | None = getattr(forward, "__code__", None)
    return None if code is None or code.co_filename.startswith(_LIBRARIES) else code


@functools.cache
def _lines(code: CodeType) -> dict[str, list[int]]:
    """The lines on which each attribute is read; and under "return", those that return."""
    line_at = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    found: dict[str, list[int]] = {}
    for instruction in dis.get_instructions(code):
        line = line_at.get(instruction.offset) or line
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found.setdefault(instruction.argval, []).append(line)
        elif instruction.opname == "RETURN_VALUE":
            found.setdefault("return", []).append(line)
    return {key: sorted(lines) for key, lines in found.items()}
