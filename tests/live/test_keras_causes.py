"""Within a Keras layer or loss, the diagnosis names the op, its line, the reason and the rows."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from keras_models import BATCH, X, fit, make_model, watch
from programs import PROGRAMS

from healthpill._recorder import Recorder


@pytest.fixture(autouse=True)
def nothing_goes_unwatched(caplog):
    yield
    assert not any("because of" in record.message for record in caplog.get_records("call"))


@pytest.fixture
def explained(monkeypatch):
    """The steps and names of the tensors that get a cause."""
    found, ask = [], Recorder.ask

    def spy(recorder, cause, tensor):
        found.append((recorder.step, tensor))
        ask(recorder, cause, tensor)

    monkeypatch.setattr(Recorder, "ask", spy)
    return found


def origin_of(server, monkeypatch, program, *arguments):
    monkeypatch.setenv("HEALTHPILL_ADDRESS", server.address)
    monkeypatch.setattr("sys.argv", [program, *arguments])
    runpy.run_path(str(PROGRAMS / program), run_name="__main__")
    print(server.command("diagnose").stdout)
    return server.diagnose()["origin"]


def with_layers(*middle):
    model = keras.Sequential([keras.Input((3,)), *middle, layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def test_a_built_in_loss_has_a_reason_and_no_line(serve, monkeypatch):
    origin = origin_of(serve(), monkeypatch, "keras_loss_overflow.py")
    assert (origin["tensor"], origin["op"]) == ("loss", "Square")
    assert (origin["why"], origin["source"]) == ("a float32 overflow", None)
    assert origin["rows"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("fault", "place", "op", "why", "text"),
    [
        ("log", "loss", "Log", "the log of a zero", "ops.log(clipped)"),
        ("norm", "layer", "RealDiv", "a division by zero: 0 divided by 0", "x / length"),
        ("sqrt", "layer", "Sqrt", "the root of a negative number", "ops.sqrt(difference)"),
        ("power", "loss", "Pow", "a fractional power of a negative number", "ops.power("),
        ("exp", "layer", "Exp", "a float32 overflow", "ops.exp("),
        ("softmax", "layer", "Softmax", "a softmax over a row that is fully masked", "softmax("),
        ("absorbed", "loss", "Log", "the log of a zero", "ops.log(x)"),
    ],
)
def test_the_op_is_named_among_several(serve, monkeypatch, explained, fault, place, op, why, text):
    origin = origin_of(serve(), monkeypatch, "keras_faults.py", fault, place)
    assert (origin["step"], origin["tensor"], origin["op"], origin["why"]) == (2, place, op, why)
    assert origin["source"]["file"].endswith("keras_faults.py")
    assert text in origin["source"]["text"]
    assert origin["rows"] == [1]
    assert explained == [(2, place)]


def test_a_derivative_after_the_last_weight_gets_its_op_and_line(serve):
    def length(x):
        return ops.sqrt(ops.sum(x * x, axis=1, keepdims=True))

    tower = layers.Dense(3, use_bias=False)
    model = keras.Sequential([keras.Input((3,)), tower, layers.Lambda(length, (1,))])
    model.compile("sgd", "mse")
    server, x = serve(), X.copy()
    x[-1] = 0
    fit(model, watch(server), x=x)
    origin = server.diagnose()["origin"]
    assert (origin["op"], origin["why"]) == ("backward of Sqrt", "the derivative of a root at zero")
    assert "ops.sqrt(" in origin["source"]["text"]


def test_masks_get_no_cause_and_training_is_unchanged(serve, explained):
    def masked():
        keras.utils.set_random_seed(0)
        mask = layers.Lambda(lambda x: 2 * x - ops.convert_to_tensor([0, 0, np.inf]), (3,))
        return with_layers(layers.Dense(3), mask, layers.Softmax())

    server = serve()
    assert fit(masked(), watch(server)) == fit(masked())
    assert server.diagnose()["verdict"] == "healthy"
    assert explained == []


def test_a_cast_that_overflows_is_named_under_mixed_precision(serve):
    server, x = serve(), X.copy()
    x[2 * BATCH + 3, 0] = 1e6
    fit(make_model(dtype="mixed_float16", steps_per_execution=2), watch(server), x=x)
    origin = server.diagnose()["origin"]
    assert (origin["step"], origin["tensor"], origin["op"]) == (2, "hidden", "Cast")
    assert (origin["why"], origin["rows"]) == ("a float16 overflow", [3])


def test_the_op_is_named_inside_a_loop(serve):
    class Cell(layers.Layer):
        state_size = 1

        def call(self, x, states):
            output = states[0] + ops.sqrt(x + 10)
            return output, [output]

    server, x = serve(), X.copy()
    x[BATCH + 2, 1] = -11
    model = with_layers(layers.Reshape((3, 1)), layers.RNN(Cell(name="cell"), name="rnn"))
    fit(model, watch(server), x=x)
    origin = server.diagnose()["origin"]
    assert (origin["step"], origin["tensor"], origin["op"]) == (1, "rnn/cell/0", "Sqrt")
    assert origin["rows"] == [2]


def test_an_op_that_only_passes_on_a_functions_nan_is_not_blamed(serve, explained):
    root = tf.function(lambda x: tf.sqrt(x), autograph=False)
    server = serve()
    fit(with_layers(layers.Lambda(lambda x: 2 * root(x), (3,), name="root")), watch(server))
    assert server.diagnose()["origin"]["tensor"] == "root"
    assert explained == []
