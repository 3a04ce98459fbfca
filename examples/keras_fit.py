"""A Keras model that goes NaN. Start `healthpill serve`, run this, then `healthpill diagnose`."""

from typing import Any

import keras
import numpy as np

import healthpill


class LogFeatures(keras.layers.Layer):
    def call(self, amounts: Any) -> Any:
        return keras.ops.log(amounts)  # Meant for amounts that are never zero.


def main() -> None:
    keras.utils.set_random_seed(0)
    amounts = np.random.default_rng(0).lognormal(size=(640, 8)).astype("float32")
    prices = np.log(amounts).sum(axis=1)
    amounts[500, 3] = 0  # A missing value, filled in with zero.

    model = keras.Sequential(
        [
            keras.Input((8,)),
            LogFeatures(),
            keras.layers.Dense(32, activation="relu"),
            keras.layers.Dense(1),
        ]
    )
    model.compile("adam", "mse", jit_compile=False)
    callback = healthpill.keras.Callback(run="keras-example")
    model.fit(amounts, prices, shuffle=False, verbose=2, callbacks=[callback])


if __name__ == "__main__":
    main()
