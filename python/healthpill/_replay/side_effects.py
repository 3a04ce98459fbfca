"""Tells what a unit does besides giving its result. It was saved only after it had done that."""

import contextlib
import pickle
import random
from typing import Any, NamedTuple

import numpy as np
import torch

from healthpill._replay import context
from healthpill._replay.file import Unit
from healthpill._replay.running import Run, Variant


class SideEffects(NamedTuple):
    changes_state: bool  # Its inputs, weights, buffers or attributes.
    draws_from_torch: bool  # From the generators whose state a context has.
    draws_from_others: bool


def side_effects_of(unit: Unit) -> SideEffects:
    run = Run(unit, Variant())
    context.restore_random(unit.context)
    before = _observe(run)
    with contextlib.suppress(Exception):
        run.results()
    return SideEffects(*(a != b for a, b in zip(before, _observe(run), strict=True)))


def _observe(run: Run) -> tuple[Any, Any, Any]:
    function, args, kwargs, _ = run.call
    modules = function.modules() if isinstance(function, torch.nn.Module) else ()
    holders = [*(vars(each) for each in modules), args, kwargs]
    values = list(_leaves(holders, depth=4))
    state = [
        [_bytes_of(each) for each in run.tensors.values()],
        [_bytes_of(each) for each in values if isinstance(each, torch.Tensor)],
        [repr(each) for each in values if isinstance(each, bool | int | float | str)],
    ]
    generators = [each.get_state() for each in values if isinstance(each, torch.Generator)]
    others = pickle.dumps((random.getstate(), np.random.get_state())), [*map(_bytes_of, generators)]
    return state, [*map(_bytes_of, context.now(with_random=True).random.values())], others


def _leaves(value: Any, depth: int) -> Any:
    if depth and isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each, depth - 1)
    else:
        yield value


def _bytes_of(tensor: Any) -> bytes:
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return bytes(flat.view(torch.uint8).numpy())
