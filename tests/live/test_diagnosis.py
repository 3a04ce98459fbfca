"""Real models that train well, and real faults planted in them."""

import json
import signal

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from models import Classifier
from tensorflow.python import debug as tf_debug

BATCH, LENGTH, WIDTH = 8, 6, 16


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        yield


def watched(server):
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    return tf_debug.TensorBoardDebugWrapperSession(session, server.address)


def diagnose(server):
    result = server.command("diagnose", "--format", "json")
    diagnosis = json.loads(result.stdout)
    assert result.returncode == {"healthy": 0, "nonfinite": 1}[diagnosis["verdict"]]
    return diagnosis


def dense(x, width):
    kernel = tf.Variable(tf.random.normal([x.shape[-1], width], stddev=0.2))
    return x @ kernel + tf.Variable(tf.zeros([width]))


class Transformer:
    """Two blocks that learn to copy, under a causal mask and a padding mask of -Inf."""

    def __init__(self, optimizer):
        self.tokens = tf.placeholder(tf.int32, [BATCH, LENGTH], name="tokens")
        self.lengths = tf.placeholder(tf.int32, [BATCH], name="lengths")
        causal = np.triu(np.full([LENGTH, LENGTH], -np.inf, "f4"), 1)
        present = tf.sequence_mask(self.lengths, LENGTH)[:, None, :]
        x = tf.gather(tf.Variable(tf.random.normal([10, WIDTH])), self.tokens)
        for _ in range(2):
            mean, variance = tf.nn.moments(x, -1, keepdims=True)
            normed = (x - mean) * tf.rsqrt(variance + 1e-5)
            scores = tf.matmul(dense(normed, WIDTH), dense(normed, WIDTH), transpose_b=True) / 4
            attention = tf.nn.softmax(tf.where_v2(present, scores + causal, -np.inf), name="attend")
            x += attention @ dense(normed, WIDTH)
            x += dense(tf.nn.dropout(tf.nn.relu(dense(x, 32)), rate=0.1), WIDTH)
        errors = tf.nn.sparse_softmax_cross_entropy_with_logits(
            labels=self.tokens, logits=dense(x, 10)
        )
        self.loss = tf.reduce_mean(errors, name="loss")
        self.train = optimizer.minimize(self.loss)
        self._random = np.random.RandomState(0)

    def step(self, session, shortest=2):
        lengths = self._random.randint(shortest, LENGTH + 1, BATCH)
        lengths[0] = shortest
        tokens = self._random.randint(10, size=[BATCH, LENGTH])
        feeds = {self.tokens: tokens, self.lengths: lengths}
        return session.run([self.loss, self.train], feeds)[0]


@pytest.mark.parametrize("optimizer", [tf.train.AdamOptimizer, tf.train.RMSPropOptimizer])
def test_a_healthy_transformer_gets_no_warning_until_a_row_is_fully_masked(serve, optimizer):
    server = serve()
    model = Transformer(optimizer(3e-3))
    session = watched(server)
    losses = []
    for step in range(120):
        losses.append(model.step(session, shortest=LENGTH if step < 5 else 2))
        if step in (0, 4, 7, 20, 60, 119):
            diagnosis = diagnose(server)
            assert (diagnosis["verdict"], diagnosis["warnings"]) == ("healthy", [])
            assert diagnosis["expected"]
            assert not diagnosis["unfinished"]
    assert losses[-1] < losses[0] / 5

    model.step(session, shortest=0)
    origin = diagnose(server)["origin"]
    assert (origin["tensor"], origin["iteration"]) == ("attend:0", 120)
    assert "fully masked" in origin["why"]
    assert origin["source"]["file"] == __file__
    assert "tf.nn.softmax(" in origin["source"]["text"]


def test_a_healthy_classifier_with_its_own_log_gets_no_warning(serve):
    server = serve()
    model = Classifier()
    model.run(tf_debug.TensorBoardDebugWrapperSession(model.session(), server.address), 300)
    diagnosis = diagnose(server)
    assert (diagnosis["verdict"], diagnosis["warnings"]) == ("healthy", [])


def test_the_server_logs_a_failure_once(serve):
    server = serve()
    model = Classifier(learning_rate=10.0)
    model.run(tf_debug.TensorBoardDebugWrapperSession(model.session(), server.address), 30)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(timeout=30) == 0
    assert server.log().count("went wrong") == 1
    assert "the log of a zero" in server.log()


def regression(dtype=tf.float32, use_resource=True):
    x = tf.placeholder(tf.float32, [4, 3], name="x")
    weight = tf.Variable(tf.ones([3, 2]) / 10, name="w", use_resource=use_resource)
    y = tf.cast(tf.matmul(tf.cast(x, dtype), tf.cast(weight, dtype), name="y"), tf.float32)
    return x, weight, tf.reduce_mean(tf.square(y - 1), name="loss")


def train(server, fetch, x, scales):
    session = watched(server)
    for scale in scales:
        session.run(fetch, {x: np.full([4, 3], scale)})


@pytest.mark.parametrize(("initial_scale", "verdict"), [(2**19, "healthy"), (2**60, "nonfinite")])
def test_tensorflows_own_loss_scaler(serve, initial_scale, verdict):
    server = serve()
    x, _, loss = regression(tf.float16)
    optimizer = tf.mixed_precision.MixedPrecisionLossScaleOptimizer(
        tf.train.GradientDescentOptimizer(0.01), tf.mixed_precision.DynamicLossScale(initial_scale)
    )
    train(server, [loss, optimizer.minimize(loss)], x, [1] * 25)
    diagnosis = diagnose(server)
    assert diagnosis["verdict"] == verdict
    if verdict == "healthy":
        assert len(diagnosis["skipped_steps"]) == 3
        assert diagnosis["warnings"] == diagnosis["unfinished"] == []
    else:
        assert diagnosis["origin"]["iteration"] == 0


def test_bad_input_is_blamed_through_clipping(serve):
    server = serve()
    x, weight, loss = regression()
    clipped, _ = tf.clip_by_global_norm(tf.gradients(loss, [weight]), 1.0)
    step = tf.train.GradientDescentOptimizer(0.01).apply_gradients([(clipped[0], weight)])
    train(server, step, x, [1, 1, np.nan, 1])
    origin = diagnose(server)["origin"]
    assert (origin["iteration"], origin["why"]) == (2, "bad input data")
    assert "tf.placeholder" in origin["source"]["text"]


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_huge_gradient_that_breaks_adam(serve, use_resource):
    server = serve()
    x, weight, _ = regression(use_resource=use_resource)
    loss = tf.reduce_sum(x @ weight, name="linear_loss")
    train(server, [loss, tf.train.AdamOptimizer().minimize(loss)], x, [1] * 5 + [1e21] + [1] * 10)
    diagnosis = diagnose(server)
    assert diagnosis["origin"]["why"] == "an optimizer update"
    assert any(warning["tensor"].startswith("gradients/") for warning in diagnosis["warnings"])
    if use_resource:
        # The state of a resource variable never passes through a tensor that could be watched.
        assert diagnosis["origin"]["role"] == "weight"
    else:
        assert (diagnosis["origin"]["role"], diagnosis["origin"]["tensor"]) == (
            "optimizer",
            "w/Adam_1:0",
        )


def test_a_step_that_dies_of_a_shape_error_shows_the_shapes(serve):
    server = serve()
    a, b = tf.placeholder(tf.float32, name="a"), tf.placeholder(tf.float32, name="b")
    product = tf.matmul(a, b, name="product")
    # This wrapper returns the error in place of raising it.
    error = watched(server).run(product, {a: np.ones([2, 3]), b: np.ones([4, 5])})
    assert isinstance(error, tf.errors.InvalidArgumentError)
    (stuck,) = diagnose(server)["unfinished"][0]["stuck"]
    assert stuck["node"] == "product"
    assert [tensor["shape"] for tensor in stuck["inputs"]] == [[2, 3], [4, 5]]


def test_a_chief_that_also_fetches_summaries_is_in_step_with_its_peers(serve):
    server = serve("--ranks", "2")
    x, weight, loss = regression()
    step = tf.train.GradientDescentOptimizer(0.01).minimize(loss)
    for rank, address in enumerate(server.addresses):
        session = tf.Session()
        session.run(tf.global_variables_initializer())
        session = tf_debug.TensorBoardDebugWrapperSession(session, address)
        for number in range(12):
            extras = [weight] if rank == 0 and number % 3 == 0 else []
            session.run([step, loss, *extras], {x: np.ones([4, 3])})
    assert diagnose(server)["warnings"] == []
