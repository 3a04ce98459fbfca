"""Real TensorFlow work, to be timed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tf_debug

Step = Callable[[], object]


def _step(fetch: Any, address: str | None, gated: bool) -> Step:
    """Runs `fetch` of the default graph, with every tensor watched if there is an address."""
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    options = tf.RunOptions()
    if address:
        op = "DebugIdentity(gated_grpc=true)" if gated else "DebugIdentity"
        tf_debug.watch_graph(options, session.graph, debug_ops=op, debug_urls=f"grpc://{address}")
    session.run(fetch, options=options)
    return lambda: session.run(fetch, options=options)


def empty_step(address: str) -> Step:
    with tf.Graph().as_default():
        return _step(tf.no_op(), address, gated=False)


def mlp_step(address: str | None = None, gated: bool = False) -> Step:
    """Trains four layers, 512 wide, on a batch of 256."""
    with tf.Graph().as_default():
        values = tf.random.normal([256, 512])
        for _ in range(4):
            weight = tf.Variable(tf.random.normal([512, 512], stddev=0.04))
            values = tf.nn.relu(values @ weight + tf.Variable(tf.zeros([512])))
        loss = tf.reduce_mean(tf.square(values - 1))
        return _step(tf.train.GradientDescentOptimizer(1e-3).minimize(loss), address, gated)


def numeric_summary(size: int) -> Step:
    """TensorFlow's own pill, of `size` bytes of float32."""
    values = tf.constant(np.random.default_rng(0).standard_normal(size // 4, dtype=np.float32))
    return lambda: tf.raw_ops.DebugNumericSummary(input=values, tensor_name="values:0")
