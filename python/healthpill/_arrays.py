"""Any framework's tensor to a pill, where the tensor lives."""

import collections
import functools
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from healthpill import _native
from healthpill._native import Pill
from healthpill._records import Reading

_DLPACK_CUDA = (2, 13)  # Device memory, and managed memory.
_LEGACY_STREAM = 1  # CUDA's default stream, both as DLPack numbers it and as a handle.

# Arrays that a GPU has yet to read, and whose owner must not reuse their memory until then.
_borrowed: collections.deque[tuple[Pill, object]] = collections.deque()
_borrowed_lock = threading.Lock()


def pill(x: object) -> Pill:
    """The health pill of a tensor of any framework, or of anything that NumPy takes for an array.

    A tensor on a GPU is reduced there, and this does not wait for it: reading a field does.
    """
    reading = read(x)
    if reading.pill is None:
        raise ValueError(f"a {reading.dtype} tensor on {reading.device} holds no numbers")
    return reading.pill


def read(x: Any) -> Reading:
    return _reader_for(type(x))(x)  # type: ignore[arg-type, unused-ignore]


@functools.cache
def _reader_for(kind: type) -> Callable[[Any], Reading]:
    torch = sys.modules.get("torch")
    if torch is not None and issubclass(kind, torch.Tensor):
        from healthpill._torch.tensors import read_tensor

        return read_tensor
    tf = sys.modules.get("tensorflow")
    if tf is not None and issubclass(
        kind, (tf.Tensor, tf.Variable, tf.IndexedSlices, tf.SparseTensor, tf.RaggedTensor)
    ):
        from healthpill import _tensorflow

        return _tensorflow.read_tensor
    jax = sys.modules.get("jax")
    if jax is not None and issubclass(kind, jax.Array | jax.core.Tracer):
        from healthpill import _jax

        return _jax.read_array
    jax_sparse = sys.modules.get("jax.experimental.sparse")
    if jax_sparse is not None and issubclass(kind, jax_sparse.JAXSparse):
        from healthpill import _jax

        return _jax.read_sparse
    scipy_sparse = sys.modules.get("scipy.sparse")
    if scipy_sparse is not None and issubclass(kind, scipy_sparse.sparray | scipy_sparse.spmatrix):
        return _read_scipy
    keras = sys.modules.get("keras")
    if keras is not None and issubclass(kind, keras.Variable):
        return lambda variable: read(variable.value)
    return read_dense


def read_dense(x: Any) -> Reading:
    if hasattr(x, "__dlpack_device__") and not isinstance(x, np.ndarray):
        kind, number = x.__dlpack_device__()
        if kind in _DLPACK_CUDA:
            return Reading(_reduce_on_gpu(x), *_type_and_shape(x), f"cuda:{number}")
        if not hasattr(x, "__array__"):
            return Reading(_native.reduce(x.__dlpack__(), "", 0), *_type_and_shape(x), "cpu")
    return _read_numpy(np.asarray(x))


def as_dense(stored: Reading, shape: tuple[int, ...]) -> Reading:
    """A sparse tensor's reading, from that of the values that it stores."""
    if stored.pill is None:
        return stored._replace(shape=shape)
    parts = 2 if stored.dtype.startswith("complex") else 1
    zeros = _native.zeros(parts * (math.prod(shape) - math.prod(stored.shape)))
    return stored._replace(pill=_native.merge(stored.pill, zeros), shape=shape)


def _read_scipy(x: Any) -> Reading:
    entries = x.tocoo(copy=True)
    entries.sum_duplicates()
    return as_dense(_read_numpy(entries.data), tuple(x.shape))


def _type_and_shape(x: Any) -> tuple[str, tuple[int, ...]]:
    dtype = getattr(x, "dtype", "")
    return str(getattr(dtype, "name", dtype)), tuple(getattr(x, "shape", ()))


def _reduce_on_gpu(x: Any) -> Pill:
    # The owner makes the default stream wait for whichever stream computes the array.
    try:
        result = _native.reduce(x.__dlpack__(stream=_LEGACY_STREAM), "", _LEGACY_STREAM)
    except BufferError:
        x = x.copy()
        result = _native.reduce(x.__dlpack__(stream=_LEGACY_STREAM), "", _LEGACY_STREAM)
    with _borrowed_lock:
        while _borrowed and _native.is_ready(_borrowed[0][0]):
            _borrowed.popleft()
        _borrowed.append((result, x))
    return result


def _read_numpy(array: np.ndarray[Any, Any]) -> Reading:
    name = _name_of(array.dtype)
    is_text = array.dtype.hasobject and all(isinstance(each, str | bytes) for each in array.flat)
    if name == "string" or is_text:
        return Reading(None, "string", array.shape, "cpu")
    if array.dtype.hasobject:
        raise TypeError("it is not an array of numbers")
    size = array.itemsize
    if size > 8 and name != "complex128":
        raise ValueError(f"the dtype {name} has no pill")
    if not array.dtype.isnative or any(stride % size for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="))
    # DLPack has no way to export ml_dtypes' types from NumPy, so all go as bits.
    bits = array.view(f"u{size}") if size <= 8 else array
    return Reading(_native.reduce(bits, name, 0), name, array.shape, "cpu")


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "SUT" else dtype.name
