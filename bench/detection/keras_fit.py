"""Two Keras models, trained by `fit`, and the bugs to plant in them."""

from typing import Any

import keras
import numpy as np

import healthpill.keras
from detection import checks
from detection.checks import final_level, require_above, require_below
from detection.runs import Trial

BATCH = 32
FEATURES = 8


class Losses(keras.callbacks.Callback):
    """Keeps each batch's own loss. Keras reports the mean so far, so that is reset."""

    def __init__(self, losses: list[float]) -> None:
        super().__init__()
        self.losses = losses

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.losses.append(float(logs["loss"]))
        self.model.reset_metrics()


class RateJump(keras.callbacks.Callback):
    def __init__(self, at: int, rate: float) -> None:
        super().__init__()
        self.at = at
        self.rate = rate

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == self.at:
            self.model.optimizer.learning_rate.assign(self.rate)


def _inputs(trial: Trial, steps: int) -> Any:
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(trial.seed)
    return np.random.default_rng(trial.seed).normal(size=(steps * BATCH, FEATURES)).astype("f4")


def _fit(trial: Trial, layers: list[Any], loss: str, x: Any, y: Any, *callbacks: Any) -> Any:
    model = keras.Sequential([keras.Input((FEATURES,)), *layers])
    model.compile(keras.optimizers.Adam(5e-3), loss, jit_compile=False)
    watcher = healthpill.keras.Callback(logdir=trial.logdir, run=trial.name)
    model.fit(x, y, BATCH, verbose=0, callbacks=[*callbacks, Losses(trial.losses), watcher])
    return model


def keras_classifier(trial: Trial, fault: str | None, at: int, steps: int) -> None:
    x = _inputs(trial, steps)
    labels = x[:, :4].argmax(1)
    if fault == "shuffled_labels":
        labels = np.random.default_rng(trial.seed).permutation(labels)
    layers = [
        keras.layers.Dense(32, "relu"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(4, "softplus" if fault == "no_softmax" else "softmax"),
    ]
    model = _fit(trial, layers, "categorical_crossentropy", x, np.eye(4, dtype="f4")[labels])
    output = np.asarray(model(x[:500]))
    if fault == "shuffled_labels":
        checks.require_no_progress(trial.losses)
    elif fault == "no_softmax":
        require_above("the sums' distance from 1", abs(output.sum(1) - 1).mean(), 0.2)
    else:
        require_above("the accuracy", (output.argmax(1) == labels[:500]).mean(), 0.85)


def keras_regression(trial: Trial, fault: str | None, at: int, steps: int) -> None:
    x = _inputs(trial, steps)
    y = np.sin(x[:, :1]) + 0.5 * x[:, 1:2]
    last_activation = {"relu_output": "relu", "softmax_of_one": "softmax"}.get(fault or "")
    layers = [
        keras.layers.Dense(32),
        keras.layers.BatchNormalization(),
        keras.layers.Activation("tanh"),
        keras.layers.Dense(1, last_activation),
    ]
    callbacks = [RateJump(at, 5.0)] if fault == "rate_jump" else []
    model = _fit(trial, layers, "mse", x, y, *callbacks)
    if fault == "rate_jump":
        checks.require_divergence(trial.losses, at)
    elif fault == "softmax_of_one":
        require_below("the output's range", np.ptp(np.asarray(model(x[:500]))), 1e-30)
    elif fault == "relu_output":
        require_above("the final loss", final_level(trial.losses), 0.25)
    else:
        require_below("the final loss", final_level(trial.losses), 0.15)
