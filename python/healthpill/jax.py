"""Logs from inside JAX's transformations."""

import atexit
import contextlib
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from healthpill._client import Client, named_leaves

__all__ = ["tap"]


def tap(client: Client, step: Any, tensors: Mapping[str, Any], role: str | None = None) -> None:
    """`client.log` that also works under jit, scan, grad and vmap.

    Under jit, `step` must be an argument of the function or be computed from one: a Python number
    is compiled in. Under vmap, a tensor is recorded whole, with the mapped axis first.
    """
    found = named_leaves(tensors, role)
    is_traced = isinstance(step, jax.core.Tracer)
    if not is_traced:
        step = operator.index(step)
    elif step.shape or not jnp.issubdtype(step.dtype, jnp.integer):
        raise TypeError(f"the step must be one integer, and is {step.dtype}{list(step.shape)}")
    recorder, every = client._recorder, client._settings.every
    found = [entry for entry in found if recorder.wants(entry[0])]
    if client._settings.disabled or not found or not (is_traced or recorder.watches(step)):
        return
    _wait_at_exit()
    client._wait_for_taps = _wait

    # Only arrays pass through the computation. The callback must keep no tracer alive.
    arrays = [_plain(leaf) if _is_jax(leaf) else None for _, _, leaf in found]
    others = [(name, its_role, None if _is_jax(leaf) else leaf) for name, its_role, leaf in found]
    fixed_step = 0 if is_traced else step

    def receive(step: Any, arrays: list[Any]) -> None:
        entries = (
            (name, its_role, other if array is None else array)
            for (name, its_role, other), array in zip(others, arrays, strict=True)
        )
        client._add(fixed_step if step is None else int(step), entries)

    def send(step: Any, arrays: list[Any]) -> None:
        step = None if step is None else jnp.ravel(step)[0]
        # JAX refuses ordered callbacks in a computation that spans devices.
        ordered = jax.device_count() == 1
        call = functools.partial(jax.debug.callback, receive, step, arrays, ordered=ordered)
        if step is None or every == 1:
            call()
        else:
            jax.lax.cond(step % every == 0, call, lambda: None)

    _whole_under_vmap(send)(step if is_traced else None, jax.lax.stop_gradient(arrays))


def _whole_under_vmap(function: Callable[..., None]) -> Any:
    """Left to itself, vmap would call back once for each row."""
    whole = jax.custom_batching.custom_vmap(function)
    whole.def_vmap(lambda _size, _is_batched, *arguments: (whole(*arguments), None))
    return whole


def _is_jax(leaf: object) -> bool:
    return any(isinstance(part, jax.Array) for part in jax.tree.leaves(leaf))


def _plain(array: Any) -> Any:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def _wait() -> None:
    # A computation that failed raises where its result is used.
    with contextlib.suppress(Exception):
        jax.effects_barrier()


@functools.cache
def _wait_at_exit() -> None:
    """Registered after the clients' own flush, and so run before it."""
    atexit.register(_wait)
