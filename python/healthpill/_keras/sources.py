"""The line of the user's code to show for a layer."""

import inspect
import os
import traceback
from collections.abc import Iterable
from typing import Any

from healthpill._records import NO_LINE, Line

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = ("/keras/src/", "/tensorflow/python/", "/torch/nn/", "/ml_dtypes/", "/optree/")


def innermost(frames: Iterable[tuple[str, int | None]]) -> Line:
    """Of a stack, outermost frame first. What lies outside the step, as `fit` does, is no help."""
    found, is_in_step = NO_LINE, False
    for file, line in frames:
        if file.startswith(_OURS):
            is_in_step = True
        elif is_in_step and _is_users(file):
            found = (file, line or 0)
    return found


def of_layer(layer: Any) -> Line:
    """Where the user defines it, or else where the user is calling it now."""
    function = getattr(layer, "function", None) or type(layer).call  # The former is a Lambda's.
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is not None and _is_users(code.co_filename):
        return code.co_filename, code.co_firstlineno
    return of_caller()


def of_caller() -> Line:
    stack = traceback.walk_stack(inspect.currentframe())
    return innermost(reversed([(frame.f_code.co_filename, line) for frame, line in stack]))


def _is_users(file: str) -> bool:
    is_python = file.startswith((os.path.dirname(os.__file__) + os.sep, "<frozen"))
    is_installed = "-packages/" in file
    is_library = file.startswith(_OURS) or any(part in file for part in _LIBRARIES)
    return not (is_python and not is_installed) and not is_library
