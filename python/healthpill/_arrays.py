"""Any framework's tensor to a pill, where the tensor lives."""

import collections
import functools
import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from healthpill import _native
from healthpill._native import Pill, Reading

_DLPACK_CUDA = (2, 13)  # Device memory, and managed memory.
_LEGACY_STREAM = 1  # CUDA's default stream, both as DLPack numbers it and as a handle.

# Arrays that a GPU has yet to use, and whose owner must not reuse their memory until then.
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


def read_number(number: float) -> Reading:
    is_finite = math.isfinite(number)
    counts = [math.isnan(number), number == -math.inf, is_finite and number < 0, number == 0]
    counts += [is_finite and number > 0, number == math.inf]
    return Reading(
        _native.make_pill(*map(int, counts), number, number, number, 0), "float64", (), ""
    )


def read_dense(x: Any) -> Reading:
    if hasattr(x, "__dlpack_device__") and not isinstance(x, np.ndarray):
        if x.__dlpack_device__()[0] in _DLPACK_CUDA:
            return _read_on_gpu(x)
        if not hasattr(x, "__array__"):
            return _native.read(x.__dlpack__(), "", _legacy_stream)
    return _read_numpy(np.asarray(x))


def as_dense(stored: Reading, shape: Sequence[int]) -> Reading:
    """Turns the reading of the values that a sparse tensor stores into that of the tensor."""
    if stored.pill is not None:
        parts = 2 if stored.dtype.startswith("complex") else 1
        zeros = parts * (math.prod(shape) - math.prod(stored.shape))
        stored.pill = _native.merge(stored.pill, _native.make_pill(0, 0, 0, zeros, *[0] * 6))
    stored.shape = shape
    return stored


def keep_until_ready(pill: Pill | None, array: object) -> None:
    with _borrowed_lock:
        while _borrowed and _native.is_ready(_borrowed[0][0]):
            _borrowed.popleft()
        if pill is not None:
            _borrowed.append((pill, array))


def _read_scipy(x: Any) -> Reading:
    entries = x.tocoo(copy=True)
    entries.sum_duplicates()
    return as_dense(_read_numpy(entries.data), tuple(x.shape))


def _legacy_stream(device: int) -> int:
    return _LEGACY_STREAM


def _read_on_gpu(x: Any) -> Reading:
    # The owner makes the default stream wait for whichever stream computes the array.
    try:
        reading = _native.read(x.__dlpack__(stream=_LEGACY_STREAM), "", _legacy_stream)
    except BufferError:
        x = x.copy()
        reading = _native.read(x.__dlpack__(stream=_LEGACY_STREAM), "", _legacy_stream)
    keep_until_ready(reading.pill, x)
    return reading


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
    return _native.read(bits, name, _legacy_stream)


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    return "string" if dtype.kind in "SUT" else dtype.name
