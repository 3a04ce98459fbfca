"""JAX's arrays, on however many devices."""

import functools
import math
from typing import Any

import jax
import numpy as np

from healthpill import _native
from healthpill._arrays import as_dense, read_dense
from healthpill._records import Reading, Shard

_Box = tuple[tuple[int, int], ...]  # Where a shard starts and stops along each axis.


def read_array(x: Any) -> Reading:
    """Each distinct shard is reduced once, on a device that holds it."""
    if isinstance(x, jax.core.Tracer):
        raise TypeError("it has no value under jit, grad or vmap; use healthpill.jax.tap there")
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    if len(x.sharding.device_set) == 1:
        return _read_shard(x)
    shards = {_box(shard.index, x.shape): shard.data for shard in reversed(x.addressable_shards)}
    readings = [_read_shard(shards[box]) for box in sorted(shards)]
    pills = [reading.pill for reading in readings if reading.pill is not None]
    whole = readings[0]._replace(pill=functools.reduce(_native.merge, pills), shape=x.shape)
    if x.is_fully_addressable:
        return whole
    return whole._replace(shape=_shape_of(set(shards)), shard=_shard_of(x, set(shards)))


def read_sparse(x: Any) -> Reading:
    """As if it were dense."""
    from jax.experimental import sparse

    if isinstance(x, sparse.BCSR):
        x = x.to_bcoo()
    if not isinstance(x, sparse.BCOO):
        return read_array(x.todense())
    # This also turns padding, whose indices are out of bounds, into zeros.
    stored = x.sum_duplicates(remove_zeros=False)
    if (
        stored.data.size > math.prod(x.shape)
        or stored.data.shape[: x.n_batch] != x.shape[: x.n_batch]
    ):
        return read_array(x.todense())
    return as_dense(read_array(stored.data), x.shape)


def _read_shard(x: Any) -> Reading:
    # DLPack has no type for JAX's packed integers, which NumPy gets as a byte each.
    is_packed = x.dtype.name in ("int4", "uint4")
    (device,) = x.devices()
    reading = read_dense(x if device.platform == "gpu" and not is_packed else np.asarray(x))
    kind = "cuda" if device.platform == "gpu" else device.platform
    return reading._replace(device="cpu" if kind == "cpu" else f"{kind}:{device.local_hardware_id}")


def _box(index: tuple[slice, ...], shape: tuple[int, ...]) -> _Box:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def _shape_of(boxes: set[_Box]) -> tuple[int, ...]:
    """Of the shards put together, or flat if they do not make a block."""
    shape = tuple(
        sum(stop - start for start, stop in set(axis)) for axis in zip(*boxes, strict=True)
    )
    size = sum(math.prod(stop - start for start, stop in box) for box in boxes)
    return shape if math.prod(shape) == size else (size,)


def _shard_of(x: Any, local: set[_Box]) -> Shard | None:
    """None if this process has the whole, or if the processes' parts overlap."""
    by_process: dict[int, set[_Box]] = {}
    for device, index in x.sharding.devices_indices_map(x.shape).items():
        by_process.setdefault(device.process_index, set()).add(_box(index, x.shape))
    parts = sorted({tuple(sorted(boxes)) for boxes in by_process.values()})
    are_disjoint = sum(map(len, parts)) == len({box for part in parts for box in part})
    if len(parts) == 1 or not are_disjoint:
        return None
    return Shard(parts.index(tuple(sorted(local))), len(parts), x.shape)
