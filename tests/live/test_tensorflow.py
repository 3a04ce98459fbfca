"""Real TensorFlow against the real server."""

import signal
import urllib.request
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
from models import Classifier, assert_pill
from tensorflow.python import debug as tf_debug
from tensorflow.python.debug.lib import debug_data

STEPS = 6


def watch_all(fetches, feeds):
    return tf_debug.WatchOptions(debug_ops=["DebugIdentity"])


def hooked(model, hook):
    with model.graph.as_default():
        return tf.train.MonitoredSession(hooks=[hook])


CLIENTS = {
    "TensorBoardDebugWrapperSession": lambda model, address: (
        tf_debug.TensorBoardDebugWrapperSession(model.session(), address)
    ),
    "GrpcDebugWrapperSession": lambda model, address: tf_debug.GrpcDebugWrapperSession(
        model.session(), address
    ),
    "TensorBoardDebugHook": lambda model, address: hooked(
        model, tf_debug.TensorBoardDebugHook(address)
    ),
    "GrpcDebugHook": lambda model, address: hooked(
        model, tf_debug.GrpcDebugHook(address, watch_fn=watch_all)
    ),
}


def gated(model, server):
    return tf_debug.TensorBoardDebugWrapperSession(model.session(), server.address)


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("learning_rate", [0.01, 10.0])
def test_training_is_unchanged_and_its_pills_are_right(serve, client, learning_rate):
    plain = Classifier(learning_rate)
    expected = plain.run(plain.session(), STEPS)
    assert np.isfinite(expected[-1]["loss:0"]) == (learning_rate < 1)

    server = serve()
    model = Classifier(learning_rate)
    np.testing.assert_equal(model.run(CLIENTS[client](model, server.address), STEPS), expected)

    rows = server.pills()
    assert len({(row["run"], row["rank"], row["attempt"]) for row in rows}) == 1
    assert set(Counter(row["tensor"] for row in rows).values()) == {STEPS}
    for iteration, values in enumerate(expected):
        step = {row["tensor"]: row for row in rows if row["iteration"] == iteration}
        for name, value in values.items():
            assert_pill(step[name], value)
    assert {"activation", "gradient", "weight"} <= {row["role"] for row in rows}


def test_every_tensor_agrees_with_tensorflows_own_dump(serve, tmp_path):
    server = serve()
    model = Classifier()
    options = tf.RunOptions()
    urls = [f"grpc://{server.address}", f"file://{tmp_path}/dump"]
    tf_debug.watch_graph(options, model.graph, debug_urls=urls)
    feeds = {model.x: np.ones([16, 8]), model.labels: np.ones([16, 4])}
    model.session().run(model.train, feeds, options=options)

    dump = debug_data.DebugDumpDir(f"{tmp_path}/dump", validate=False)
    rows = {row["tensor"]: row for row in server.pills()}
    assert sorted(rows) == sorted(datum.tensor_name for datum in dump.dumped_tensor_data)
    assert len(rows) > 20
    for datum in dump.dumped_tensor_data:
        if rows[datum.tensor_name]["dtype"] != "resource":
            assert_pill(rows[datum.tensor_name], datum.get_tensor())


def test_a_tensor_of_many_chunks(serve):
    server = serve()
    value = np.random.RandomState(0).randn(3000, 1000).astype("f4") + 1000
    value[1023, -1], value[1024, 0] = np.nan, -np.inf
    with tf.Graph().as_default():
        x = tf.placeholder(tf.float32)
        session = tf_debug.TensorBoardDebugWrapperSession(tf.Session(), f"grpc://{server.address}")
        session.run(tf.negative(x, name="big"), {x: value})
    (row,) = server.pills("--tensor", "^big$")
    assert_pill(row, -value)


def test_watch_and_every_keep_tensors_in_the_trainer(serve):
    server = serve("--watch", "^(hidden|loss)$", "--every", "3")
    model = Classifier()
    session = gated(model, server)
    model.run(session, 8)
    seen = [(row["iteration"], row["tensor"]) for row in server.pills()]
    assert seen == [(i, name) for i in (0, 3, 6) for name in ("hidden:0", "loss:0")]

    # A server that filters nothing and knows no graph shows what the gates let through.
    server.kill()
    (server.logdir).rename(server.logdir.with_name("old"))
    witness = serve(port=server.port)
    model.run(session, 1)
    assert witness.pills() == []


def test_pills_that_the_client_computed_are_stored(serve):
    server = serve()
    model = Classifier()
    summaries = tf_debug.GrpcDebugWrapperSession(
        model.session(),
        f"{server.address}/exp1/rank3",
        watch_fn=lambda *_: tf_debug.WatchOptions("DebugNumericSummary", "^hidden$"),
    )
    (values,) = model.run(summaries, 1)
    (row,) = server.pills("--tensor", "^hidden$")
    assert (row["run"], row["rank"], row["dtype"]) == ("exp1", 3, "float32")
    assert_pill(row, values["hidden:0"])


def test_each_port_is_a_rank(serve):
    server = serve("--run", "job", "--ranks", "2", "--first_rank", "6")
    for address in server.addresses:
        model = Classifier()
        model.run(tf_debug.TensorBoardDebugWrapperSession(model.session(), address), 2)
    seen = [
        (row["run"], row["rank"], row["iteration"]) for row in server.pills("--tensor", "^loss$")
    ]
    assert seen == [("job", 6, 0), ("job", 6, 1), ("job", 7, 0), ("job", 7, 1)]


def test_finished_steps_survive_kill_9_and_the_run_goes_on(serve):
    server = serve("--every", "2")
    model = Classifier()
    session = gated(model, server)
    model.run(session, 3)
    server.kill()
    assert [row["iteration"] for row in server.pills("--tensor", "^loss$")] == [0, 2]

    restarted = serve(port=server.port)
    model.run(session, 2)
    rows = restarted.pills("--tensor", "^loss$")
    assert [row["iteration"] for row in rows] == [0, 2, 3, 4]
    assert len({(row["run"], row["attempt"]) for row in rows}) == 1


@pytest.mark.parametrize("compile_", [lambda function: function, tf2.function])
def test_debug_identity_v3_needs_no_session(serve, compile_):
    server = serve()

    def tap(value, name):
        urls = [f"grpc://{server.address}/v3"]
        return tf2.raw_ops.DebugIdentityV3(input=value, tensor_name=f"{name}:0", debug_urls=urls)

    def step(number, x, tap):
        with tf2.control_dependencies([tap(number, "step")]):
            return tap(tf2.math.log(x - tf2.cast(number, tf2.float32)), "log")

    x = tf2.range(8, dtype=tf2.float32)
    watched = compile_(lambda number: step(number, x, tap))
    numbers = [tf2.constant(number, tf2.int64) for number in (3, 4, 7)]
    expected = [step(number, x, lambda value, _: value).numpy() for number in numbers]
    np.testing.assert_equal([watched(number).numpy() for number in numbers], expected)

    # The stream stays open as long as the process lives, and the trainer has not even waited for
    # the server to accept it.
    while not server.pills():
        pass
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(timeout=30) == 0
    rows = server.pills("--tensor", "^log$")
    assert [row["step"] for row in rows] == [3, 4, 7]
    for row, value in zip(rows, expected, strict=True):
        assert_pill(row, value)


def test_the_banner_names_working_addresses_on_loopback(serve):
    server = serve("--path_prefix", "a.b/")
    server.process.send_signal(signal.SIGHUP)  # A closed terminal does not stop it.
    assert server.address.startswith("127.0.0.1:")
    assert f'TensorBoardDebugWrapperSession(sess, "{server.address}")' in server.banner
    url = next(word for word in server.banner.split() if word.startswith("http://127.0.0.1:"))
    assert url.endswith("/a.b/")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url + "healthz"
    ) as response:
        assert response.read() == b"ok\n"
