"""Trains watched and unwatched, in a process of its own: a backend is chosen once.

On TensorFlow it mirrors the model over two devices. It prints the last bias.
"""

import contextlib
import sys

import keras
import numpy as np

import healthpill

scope = contextlib.nullcontext
if keras.config.backend() == "tensorflow":
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope


def train(*callbacks):
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
    with scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, name="head")])
        model.compile(keras.optimizers.Adam(0.1), "mse")
    model.fit(x, x[:, :1], 4, shuffle=False, verbose=0, callbacks=list(callbacks))
    return model.get_weights()


watched = train(healthpill.keras.Callback(sys.argv[1]))
np.testing.assert_equal(watched, train())
print(float(watched[1][0]))
