"""What real Keras sends to the real server."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras_models import BATCH, Log, X, Y, assert_close, by_key, fit, make_model, steps_of, watch
from models import assert_pill

import healthpill


@pytest.fixture(autouse=True)
def nothing_goes_unwatched(caplog):
    yield
    assert not any("because of" in record.message for record in caplog.get_records("call"))


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_step_is_recorded_in_order_with_numpys_values(serve, run_eagerly):
    server = serve()
    model = make_model(lambda: keras.optimizers.SGD(0.1, clipvalue=0.25), run_eagerly=run_eagerly)
    kernel, bias, head_kernel, head_bias = model.get_weights()
    fit(model, watch(server))

    x, y = X[:BATCH], Y[:BATCH]
    hidden = np.maximum(x @ kernel + bias, 0)
    head = hidden @ head_kernel + head_bias
    gradient = x.T @ (2 * (head - y) / BATCH @ head_kernel.T * (hidden > 0))
    clipped = np.clip(gradient, -0.25, 0.25)
    rows = server.pills("--step", "0")
    found = by_key(rows)
    assert_pill(found["input", "activation"], x)
    assert_close(found["hidden", "activation"], hidden)
    assert_close(found["loss", "activation"], np.mean((head - y) ** 2))
    assert_close(found["hidden/kernel", "local_gradient"], gradient)
    assert_close(found["hidden/kernel", "gradient"], clipped)
    assert_close(found["hidden/kernel", "weight"], kernel - 0.1 * clipped)
    assert [row["tensor"] for row in rows[:10]] == [
        *("learning_rate", "input", "target", "hidden", "head", "loss"),
        *("head/bias", "head/kernel", "hidden/bias", "hidden/kernel"),
    ]
    assert server.diagnose()["verdict"] == "healthy"


def test_nested_shared_and_late_built_layers_are_seen_and_training_is_unchanged(serve):
    class Block(layers.Layer):
        def build(self, shape):
            self.dense = layers.Dense(3, name="dense")

        def call(self, x):
            y = self.dense(x)
            return {"sum": x + y, "product": x * y}

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.block = Block(name="block")
            self.shared = layers.Dense(3, "tanh", name="shared")
            parts = [layers.BatchNormalization(name="norm"), layers.Dropout(0.3, name="drop")]
            self.tower = keras.Sequential(parts, name="tower")
            self.rnn = layers.RNN(layers.SimpleRNNCell(1, name="cell"), name="rnn")

        def call(self, x):
            both = self.block(x)
            x = self.tower(self.shared(both["sum"]) + self.shared(both["product"]))
            return 2 * self.rnn(x[..., None])

    def train(*callbacks):
        keras.utils.set_random_seed(0)
        model = Net()
        model.compile("adam", "mse")
        return fit(model, *callbacks)

    server = serve()
    assert train(watch(server)) == train()
    rows = server.pills("--step", "0")
    # Keras calls a cell once before the loop, to learn its shape.
    assert [row["tensor"] for row in rows if row["role"] == "activation"] == [
        *("input", "target", "block/dense", "block/product", "block/sum", "shared", "shared"),
        *("tower/norm", "tower/drop", "tower", *["rnn/cell/0"] * (1 + 3), "rnn"),
        *("output", "loss"),
    ]
    assert {("tower/norm/moving_mean", "weight"), ("shared/bias/velocity", "optimizer")} <= set(
        by_key(rows)
    )


def test_the_diagnosis_names_the_users_layer_its_line_and_its_input(serve):
    server = serve()
    inputs = keras.Input((3,))
    positive = layers.ReLU(name="relu")(inputs)
    model = keras.Model(inputs, layers.Dense(1)(Log(name="log")(positive)))
    model.compile("sgd", "mse")
    x = np.abs(X)
    x[2 * BATCH, 0] = -1
    fit(model, watch(server), x=x)

    origin = server.diagnose()["origin"]
    assert (origin["step"], origin["tensor"], origin["op"]) == (2, "log", "Log")
    assert origin["why"] == "the log of a zero"
    assert [each["tensor"] for each in origin["inputs"]] == ["relu"]
    assert origin["source"]["line"] == inspect.getsourcelines(Log.call)[1] + 1
    assert origin["source"]["text"] == "return keras.ops.log(x)"


def test_bad_data_is_blamed_and_send_every_sends_the_run_up(serve):
    server = serve()
    y = Y.copy()
    y[3 * BATCH] = np.nan
    fit(make_model(), watch(server, send_every=100), y=y)
    origin = server.diagnose()["origin"]
    assert (origin["step"], origin["tensor"], origin["why"]) == (3, "target", "bad input data")
    assert steps_of(server) == [0, 1, 2, 3]


def test_optimizer_state_that_overflows_is_blamed(serve):
    server = serve()
    model = make_model()
    model.compile("adam", "mae")
    x = X.copy()
    x[2 * BATCH] *= 1e22
    fit(model, watch(server), x=x)
    origin = server.diagnose()["origin"]
    assert (origin["step"], origin["role"]) == (2, "optimizer")
    assert origin["tensor"].endswith("kernel/velocity")
    assert steps_of(server, "--tensor", "velocity")[:2] == [0, 2]


def test_steps_count_on_across_epochs_and_fits_and_leave_out_validation(serve):
    server = serve()
    model, callback = make_model(), watch(server, first_step=10, include="^hidden$")
    fit(model, callback, epochs=2, validation_data=(X, Y))
    model.predict(X, verbose=0, callbacks=[callback])
    model.evaluate(X, Y, verbose=0, callbacks=[callback])
    fit(model, callback)
    assert [(row["step"], row["attempt"]) for row in server.pills()] == [
        (step, server.pills("--step", "10")[0]["attempt"]) for step in range(10, 22)
    ]


@pytest.mark.parametrize("every", [1, 7])
def test_steps_per_execution_keeps_each_batch_a_step(serve, every):
    server = serve()
    watched = fit(make_model(steps_per_execution=3), watch(server, every=every), epochs=4)
    assert watched == fit(make_model(steps_per_execution=3), epochs=4)
    rows = server.pills("--tensor", "^input$")
    assert [row["step"] for row in rows] == list(range(0, 16, every))
    for row in rows:
        assert_pill(row, X.reshape(4, BATCH, 3)[row["step"] % 4])


def test_an_embeddings_gradient_has_the_dense_tensors_pill(serve):
    server = serve()
    model = keras.Sequential([layers.Embedding(10, 2, name="table")])
    model.compile("sgd", lambda _, prediction: keras.ops.sum(prediction))
    fit(model, watch(server), x=np.array([1, 1, 1, 7]), y=np.zeros(4))
    dense = np.zeros((10, 2))
    dense[1], dense[7] = 3, 1
    assert_pill(by_key(server.pills())["table/embeddings", "gradient"], dense)


def test_steps_that_the_loss_scaler_skips_are_marked_and_healthy(serve):
    def scaled():
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 2.0**17)
        return make_model(lambda: optimizer, "mixed_float16")

    server, model = serve(), scaled()
    assert fit(model, watch(server), epochs=3) == fit(scaled(), epochs=3)
    diagnosis = server.diagnose()
    assert diagnosis["verdict"] == "healthy"
    assert len(diagnosis["skipped_steps"]) == 12 - int(model.optimizer.iterations) > 0
    last = by_key(server.pills("--step", "11"))
    assert last["hidden", "activation"]["dtype"] == "float16"
    assert last["head/kernel", "local_gradient"]["max"] == last["head/kernel", "gradient"]["max"]


@pytest.fixture
def unfused():
    """With oneDNN, fusing ops changes the last bits."""
    tf.config.optimizer.set_experimental_options({"remapping": False})
    yield
    tf.config.optimizer.set_experimental_options({"remapping": True})


def test_accumulated_gradients_are_applied_once_and_weights_do_not_look_frozen(serve, unfused):
    def accumulating():
        return make_model(lambda: keras.optimizers.SGD(0.1, gradient_accumulation_steps=6))

    server = serve()
    assert fit(accumulating(), watch(server), epochs=4) == fit(accumulating(), epochs=4)
    rows = server.pills("--tensor", "^head/bias$")
    local = [row["mean"] for row in rows if row["role"] == "local_gradient"]
    applied = {row["step"]: row["mean"] for row in rows if row["role"] == "gradient"}
    assert applied == pytest.approx({5: np.mean(local[:6]), 11: np.mean(local[6:12])}, rel=1e-5)
    assert server.diagnose()["warnings"] == []


def test_tensorflows_tensors_have_their_dense_values_pills():
    dense = np.array([[0, 0], [4, -6], [0, 0]], np.float32)
    rows = tf.IndexedSlices(tf.constant([[1.0, -2], [3, -4]]), tf.constant([1, 1]), [3, 2])
    for tensor in (
        tf.constant(dense),
        tf.constant(dense, tf.bfloat16),
        tf.bitcast(tf.constant(dense, tf.int8), tf.qint8),
        tf.Variable(dense),
        keras.Variable(dense),
        tf.sparse.from_dense(dense),
        tf.ragged.constant([[0, 0, 4], [-6], [0, 0]]),
        rows,
    ):
        pill = healthpill.pill(tensor)
        assert (pill.count, pill.zero, pill.min, pill.max) == (6, 4, -6, 4)
        assert pill.variance == pytest.approx(dense.var())


def test_a_string_tensor_is_recorded_without_a_pill(serve):
    server = serve()
    with healthpill.Client(server.address) as client:
        client.log(0, {"words": tf.constant(["a", "b"])})
    (row,) = server.pills()
    assert (row["dtype"], row["shape"], row["nan"]) == ("string", [2], None)


@pytest.mark.parametrize(("activation", "kinds"), [("softmax", []), (None, ["target_mismatch"])])
def test_logits_that_are_taken_for_probabilities_get_a_warning(files, activation, kinds):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([X.shape[1]]), keras.layers.Dense(3, activation)])
    model.compile("adam", "categorical_crossentropy")
    callback = healthpill.keras.Callback(logdir=files.logdir)
    model.fit(X, np.eye(3)[X[:, :3].argmax(1)], BATCH, 4, verbose=0, callbacks=[callback])
    assert [each["kind"] for each in files.diagnose()["warnings"]][:1] == kinds


def test_a_loss_by_its_short_name_and_a_schedule_under_accumulation_are_watched(files):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    optimizer = keras.optimizers.SGD(schedule, gradient_accumulation_steps=2)
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1, "sigmoid")])
    model.compile(optimizer, "crossentropy")
    expected = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: expected.append(float(optimizer.learning_rate))
    )
    callbacks = [healthpill.keras.Callback(logdir=files.logdir), note]
    model.fit(np.eye(3)[[0, 1, 2, 0]], np.ones(4), 1, verbose=0, callbacks=callbacks)
    rates = [row["mean"] for row in files.pills("--tensor", "learning_rate")]
    assert rates == pytest.approx(expected)
