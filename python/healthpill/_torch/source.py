"""Finds the line of code that stands for an op or a module."""

import dis
import enum
import functools
import inspect
import os
import sys
from types import CodeType, FrameType

import torch

from healthpill._records import NO_LINE, Line
from healthpill._torch.names import Place

_FRAMEWORK = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_PYTHON = (os.path.dirname(os.__file__) + os.sep, "<frozen")


class _Owner(enum.Enum):
    FRAMEWORK = enum.auto()  # PyTorch, Python itself, or this package.
    LIBRARY = enum.auto()
    USER = enum.auto()


class _Owners(dict[str, _Owner]):
    def __missing__(self, file: str) -> _Owner:
        if file.startswith(_FRAMEWORK):
            owner = _Owner.FRAMEWORK
        elif "-packages" + os.sep in file:
            owner = _Owner.LIBRARY
        else:
            owner = _Owner.FRAMEWORK if file.startswith(_PYTHON) else _Owner.USER
        self[file] = owner
        return owner


_owners = _Owners()  # By file.
_OF_FRAMEWORK, _OF_USER = _Owner.FRAMEWORK, _Owner.USER  # An enum's member is slow to look up.


def lines_of_op(frame: FrameType | None, caller: Line | None) -> tuple[Line, ...]:
    """The innermost line outside PyTorch; and if that is a library's, then the user's own too.
    `caller` saves the walk to that one."""
    while frame is not None:
        file = frame.f_code.co_filename
        if (owner := _owners[file]) is not _OF_FRAMEWORK:
            line = file, frame.f_lineno
            caller = None if owner is _OF_USER else caller or users_line(frame)
            return (line, caller) if caller else (line,)
        frame = frame.f_back
    return ()


def users_line(frame: FrameType | None) -> Line | None:
    while frame is not None and _owners[frame.f_code.co_filename] is not _OF_USER:
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def calling_line() -> Line:
    """The innermost line on the stack that is neither PyTorch's nor ours."""
    return next(iter(lines_of_op(sys._getframe(), NO_LINE)), NO_LINE)


def line_of(place: Place) -> Line | None:
    """Where a module of the user's own returns, or else where the nearest such uses this one. None
    if only PyTorch's containers hold it."""
    if code := _own_forward(type(place.module)):
        returns = _lines(code).get("return")
        return code.co_filename, returns[-1] if returns else code.co_firstlineno
    outer = place
    while outer.parent is not None:
        code = _own_forward(type(outer.parent.module))
        if code and (uses := _lines(code).get(outer.attribute)):
            # Of several lines that use a container, most only list or count what it holds.
            is_plain = outer is place or uses[0] == uses[-1]
            return (code.co_filename, uses[0]) if is_plain else NO_LINE
        outer = outer.parent
    return None


def _own_forward(kind: type) -> CodeType | None:
    try:
        forward = inspect.unwrap(getattr(kind, "forward", len))
    except ValueError:  # Its decorators go round in a circle.
        return None
    code: CodeType | None = getattr(forward, "__code__", None)
    return None if code is None or _owners[code.co_filename] is _OF_FRAMEWORK else code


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
