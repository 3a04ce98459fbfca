"""TensorFlow's tensors that are not plain arrays."""

from typing import Any

import tensorflow as tf

from healthpill._arrays import as_dense, read_dense
from healthpill._records import Reading


def read_composite(x: Any) -> Reading:
    """A variable, or a sparse tensor as if it were dense."""
    if isinstance(x, tf.Variable):
        return read_dense(x.value())
    values = x.values
    if isinstance(x, tf.IndexedSlices):
        # Rows that occur more than once add up.
        rows, places = tf.unique(x.indices)
        values = tf.math.unsorted_segment_sum(values, places, tf.size(rows))
    return as_dense(read_dense(values), tuple(x.dense_shape.numpy().tolist()))
