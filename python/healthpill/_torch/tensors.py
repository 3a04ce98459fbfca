"""Every kind of PyTorch tensor to a pill, without a copy where there is a way."""

import functools
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from healthpill import _native
from healthpill._arrays import as_dense
from healthpill._native import Pill
from healthpill._records import Reading, Shard

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def read_tensor(tensor: Any) -> Reading:
    if type(tensor) not in _PLAIN:
        # A DTensor exports its global shape and no memory.
        if hasattr(tensor, "placements"):
            return read_tensor(tensor._local_tensor)._replace(shard=_shard_of(tensor))
        if hasattr(tensor, "trigger_wait"):  # A collective's result.
            return read_tensor(tensor.trigger_wait())
    if tensor.is_nested:
        return read_tensor(tensor.detach().contiguous().values())
    if tensor.layout is not torch.strided:
        sparse = tensor.detach().coalesce() if tensor.is_sparse else tensor.detach()
        return as_dense(read_tensor(sparse.values()), tuple(tensor.shape))
    dtype, device = _text(tensor.dtype), _text(tensor.device)
    return Reading(None if tensor.is_meta else _reduce(tensor), dtype, tuple(tensor.shape), device)


@functools.cache
def _text(dtype_or_device: object) -> str:
    return str(dtype_or_device).removeprefix("torch.")


def _reduce(tensor: Any) -> Pill:
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    elif tensor.is_neg() or tensor.is_conj():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.is_cuda:
        return _native.reduce(to_dlpack(tensor if tensor.is_cpu else tensor.cpu()), "", 0)
    # On its stream the tensor is read before anything can overwrite it or reuse its memory.
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    try:
        return _native.reduce(to_dlpack(tensor), "", stream)
    except BufferError:
        return _native.reduce(to_dlpack(tensor.detach().contiguous()), "", stream)


def _shard_of(dtensor: Any) -> Shard | None:
    """None for a replica of the whole, and for partial sums, whose pills do not merge."""
    mesh = dtensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None or any(placement.is_partial() for placement in dtensor.placements):
        return None
    place, places = 0, 1
    for axis, placement in enumerate(dtensor.placements):
        if not placement.is_replicate():
            place = place * mesh.size(axis) + coordinate[axis]
            places *= mesh.size(axis)
    return Shard(place, places, tuple(dtensor.shape)) if places > 1 else None
