"""The Keras callback leaves training as it was, however that runs or ends."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from keras import layers
from keras_models import Log, X, Y, by_key, fit, make_model, steps_of, watch
from models import assert_pill


class Fail(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if batch == 3:
            raise KeyboardInterrupt


def test_the_model_is_saved_as_it_was_and_then_trains_unwatched(serve, tmp_path):
    server, model = serve(), make_model()
    attributes = [set(vars(layer)) for layer in model.layers]
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras", save_freq=2)
    weights = fit(model, watch(server), checkpoint)
    assert [set(vars(layer)) for layer in model.layers] == attributes
    assert not {"apply", "compute_loss", "train_step"} & {*vars(model), *vars(model.optimizer)}
    for copy in (
        keras.models.load_model(tmp_path / "model.keras"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert [weight.tobytes() for weight in copy.get_weights()] == weights
    fit(model)
    assert steps_of(server) == [0, 1, 2, 3]


def test_a_failing_callback_restores_the_model_and_sends_what_was_held_back(serve):
    server, model = serve(), make_model()
    model.make_train_function()
    function = model.train_function
    with pytest.raises(KeyboardInterrupt):
        fit(model, watch(server, send_every=100), Fail())
    assert model.train_function is function
    assert steps_of(server) == [0, 1, 2]


def test_failing_validation_sends_what_was_held_back_and_a_later_fit_counts_on(serve):
    server, model = serve(), make_model(run_eagerly=True)
    callback = watch(server, send_every=5)
    with pytest.raises(ValueError, match="shape"):
        fit(model, callback, validation_data=(X[:, :2], Y))
    assert steps_of(server) == [0, 1, 2, 3]
    fit(model, callback)
    assert 5 in steps_of(server)


def test_a_step_that_fails_is_sent_as_far_as_it_got(serve):
    server = serve()
    check = layers.Lambda(lambda x: tf.debugging.check_numerics(x, "bad"), (3,))
    model = keras.Sequential([keras.Input((3,)), Log(name="log"), check, layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    with pytest.raises(tf.errors.InvalidArgumentError):
        fit(model, watch(server))
    assert [row["tensor"] for row in server.pills()] == ["learning_rate", "input", "target", "log"]
    assert "call" not in vars(check)


def test_a_layers_own_xla_function_and_random_ops_are_left_alone(serve):
    class Noisy(layers.Layer):
        def __init__(self):
            super().__init__(name="noisy")
            self.dense = layers.Dense(1)
            self.dense.build((None, 3))
            self.compiled = tf.function(lambda x: self.dense(x), jit_compile=True, autograph=False)

        def call(self, x):
            return self.compiled(x + tf.random.normal(tf.shape(x)))

    def train(*callbacks):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), Noisy()])
        model.compile("sgd", "mse")
        return fit(model, *callbacks)

    server = serve()
    assert train(watch(server, every=2)) == train()
    assert steps_of(server, "--tensor", "^noisy$") == [0, 2]


def test_under_xla_one_warning_says_what_is_hidden(serve, caplog):
    server, model = serve(), make_model(jit_compile=True)
    assert fit(model, watch(server)) == fit(make_model(jit_compile=True))
    (warning,) = (record.message for record in caplog.records if record.name == "healthpill")
    assert "jit_compile=False" in warning
    last = by_key(server.pills("--step", "3"))
    assert_pill(last["head/kernel", "weight"], model.get_weights()[2])
    assert ("mean_loss", "activation") in last


def test_disabled_it_touches_nothing(serve, monkeypatch):
    class Inspect(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            assert self.model.train_function is function

    monkeypatch.setenv("HEALTHPILL_DISABLE", "1")
    server, model = serve(), make_model()
    model.make_train_function()
    function = model.train_function
    fit(model, watch(server), Inspect())
    assert server.diagnose()["verdict"] == "no_data"


@pytest.mark.parametrize(
    ("setup", "inputs_a_step", "gradients_a_step"),
    [("mirrored", 2, 1), ("jax", 0, 0), ("torch", 1, 1)],
)
def test_other_backends_and_strategies_train_unchanged(
    serve, setup, inputs_a_step, gradients_a_step
):
    server = serve()
    script = Path(__file__).with_name("keras_trainer.py")
    backend = "tensorflow" if setup == "mirrored" else setup
    result = subprocess.run(
        [sys.executable, script, server.address],
        env=os.environ | {"KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("healthpill:") == (setup == "jax"), result.stderr
    rows = server.pills("--step", "3")
    keys = [(row["tensor"], row["role"]) for row in rows]
    assert keys.count(("input", "activation")) == inputs_a_step
    assert keys.count(("head/kernel", "gradient")) == gradients_a_step
    assert by_key(rows)["head/bias", "weight"]["mean"] == float(result.stdout)
