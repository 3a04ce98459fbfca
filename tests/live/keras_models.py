"""What the Keras tests train, and how they read the store."""

import keras
import numpy as np
import pytest
from keras import layers

import healthpill

BATCH = 4
X = np.random.default_rng(0).normal(size=(4 * BATCH, 3)).astype(np.float32)
Y = X.sum(axis=1, keepdims=True)


def make_model(optimizer=lambda: keras.optimizers.SGD(0.1), dtype=None, **options):
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(5, "relu", name="hidden", dtype=dtype)
    model = keras.Sequential([keras.Input((3,)), hidden, layers.Dense(1, name="head", dtype=dtype)])
    model.compile(optimizer(), "mse", **options)
    return model


def fit(model, *callbacks, x=X, y=Y, **options):
    model.fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=list(callbacks), **options)
    return [weight.tobytes() for weight in model.get_weights()]


def watch(server, **options):
    return healthpill.keras.Callback(server.address, **options)


def by_key(rows):
    return {(row["tensor"], row["role"]): row for row in rows}


def steps_of(server, *flags):
    return sorted({row["step"] for row in server.pills(*flags)})


def assert_close(row, value):
    assert row["shape"] == list(np.shape(value))
    got = [row[field] for field in ("min", "max", "mean", "variance")]
    expected = [np.min(value), np.max(value), np.mean(value), np.var(value)]
    assert got == pytest.approx(expected, rel=1e-4, abs=1e-6)


class Log(layers.Layer):
    def call(self, x):
        return keras.ops.log(x)
