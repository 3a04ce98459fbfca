"""Real JAX against the real server."""

import collections
import dataclasses
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental import sparse
from models import assert_pill

import healthpill
from healthpill.jax import tap

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
TRAINER = Path(__file__).with_name("jax_trainer.py")


def names(rows):
    return [(row["step"], row["tensor"]) for row in rows]


def assert_pill_of(tensor, value):
    pill = healthpill.pill(tensor)
    fields = {name: getattr(pill, name) for name in dir(pill) if not name.startswith("_")}
    assert_pill(fields | {"shape": list(value.shape)}, value)


def test_taps_under_jit_and_grad_come_in_order_and_change_no_result(serve):
    def train(log):
        def loss_of(params, step):
            hidden = jnp.tanh(X @ params["kernel"])
            log(step, {"hidden": hidden})
            return jnp.mean(hidden**2)

        @jax.jit
        def update(params, step):
            loss, grads = jax.value_and_grad(loss_of)(params, step)
            params = jax.tree.map(lambda weight, grad: weight - 0.1 * grad, params, grads)
            log(step, {"params": params, "grads": grads, "loss": loss})
            return params

        params = {"kernel": X.T}
        for step in range(3):
            params = update(params, step)
        return np.asarray(params["kernel"])

    server = serve()
    with healthpill.Client(server.address) as client:
        kernel = train(lambda step, tensors: tap(client, step, tensors))
    assert kernel.tobytes() == train(lambda step, tensors: None).tobytes()
    rows = server.pills()
    order = ("hidden", "loss", "grads/kernel", "params/kernel")
    assert names(rows) == [(step, name) for step in range(3) for name in order]
    assert [row["role"] for row in rows[:4]] == ["activation", "activation", "gradient", "weight"]
    assert_pill(rows[-1], kernel)


def test_a_scan_over_steps_is_diagnosed_at_the_first_bad_tensor(serve):
    def body(x, step):
        tap(client, step, {"x": x})
        tap(client, step, {"root": jnp.sqrt(x)})
        tap(client, step, {"loss": jnp.sqrt(x).sum()})
        return x - 1, None

    server = serve()
    with healthpill.Client(server.address) as client:
        jax.lax.scan(body, jnp.array([2.5, 9]), jnp.arange(6))
    origin = server.diagnose()["origin"]
    assert (origin["step"], origin["tensor"]) == (3, "root")


@pytest.mark.parametrize(
    "transform",
    [
        jax.vmap,
        lambda f: jax.jit(jax.vmap(jax.grad(f))),
        lambda f: jax.jit(jax.grad(lambda x: jax.vmap(f)(x).sum())),
        lambda f: jax.jit(jax.grad(jax.checkpoint(f))),
        jax.grad,
    ],
    ids=["vmap", "vmap of grad", "grad of vmap", "checkpoint", "grad without jit"],
)
def test_a_transformed_tensor_is_recorded_once_and_whole(serve, transform):
    def function(x):
        tap(client, 0, {"double": 2 * x})
        return jnp.sin(x).sum()

    server = serve()
    with healthpill.Client(server.address) as client:
        transform(function)(X)
    (row,) = server.pills()
    assert_pill(row, 2 * X)


def test_every_and_include_apply_inside_jit(serve):
    server = serve()
    with healthpill.Client(server.address, every=3, include="kept") as client:
        function = jax.jit(
            jax.vmap(lambda step, x: tap(client, step, {"kept": x, "x": x}), (None, 0))
        )
        for step in range(7):
            function(step, X)
    assert names(server.pills()) == [(0, "kept"), (3, "kept"), (6, "kept")]


def test_log_and_flush_wait_for_the_taps_before_them(serve):
    @jax.jit
    def slow(step, x):
        tap(client, step, {"late": jax.lax.fori_loop(0, 50, lambda _, x: jnp.tanh(x @ x), x)})
        return x

    server = serve()
    with healthpill.Client(server.address) as client:
        slow(0, jnp.eye(256))
        client.log(0, {"loss": 1.0})
        slow(1, jnp.eye(256))
        assert client.flush()
        assert names(server.pills()) == [(0, "late"), (0, "loss"), (1, "late")]


def test_a_disabled_client_adds_nothing_to_the_computation(monkeypatch):
    monkeypatch.setenv("HEALTHPILL_DISABLE", "1")
    client = healthpill.Client()
    assert not jax.make_jaxpr(lambda step, x: tap(client, step, {"x": x}))(0, X).eqns


def test_logging_a_tracer_warns_and_points_to_tap(serve, caplog):
    with healthpill.Client(serve().address) as client:
        jax.jit(lambda x: client.log(0, {"x": x}))(X)
    assert "healthpill.jax.tap" in caplog.text


@pytest.mark.parametrize("jitted", [False, True])
def test_the_leaves_of_any_pytree_are_named_by_their_paths(serve, jitted):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        kernel: object
        activation: object

    def log(x, key, matrix):
        adam = collections.namedtuple("Adam", "count mu")(3, {"dense": Layer(x, jnp.tanh)})
        empty = collections.namedtuple("Empty", "")()
        tensors = {"opt_state": (adam, empty, None), "key": key, "matrix": matrix}
        tap(client, 0, tensors) if jitted else client.log(0, tensors)

    server = serve()
    matrix = np.diag([1.0, -2, 0])
    with healthpill.Client(server.address) as client:
        (jax.jit(log) if jitted else log)(X, jax.random.key(7), sparse.BCOO.fromdense(matrix))
    rows = {row["tensor"]: row for row in server.pills()}
    assert list(rows) == ["key", "matrix", "opt_state/0/count", "opt_state/0/mu/dense/kernel"]
    assert_pill(rows["key"], [0, 7])
    assert_pill(rows["matrix"], matrix)
    assert_pill(rows["opt_state/0/mu/dense/kernel"], X)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_narrow_types_have_the_pill_of_their_values(dtype):
    values = np.array([0, 1, 7, 3] if dtype == "uint4" else [0, 1, -8, 3])
    assert_pill_of(jnp.array(values, dtype), values)


def test_a_sparse_array_has_the_dense_ones_pill_despite_repeats_and_padding():
    dense = np.array([[0, 3, 0], [0, 0, -4]], np.float32)
    data, rows, columns = np.float32([1, 2, -4, 9]), [0, 0, 1, 2], [1, 1, 2, 3]
    assert_pill_of(sparse.BCOO((data, np.transpose([rows, columns])), shape=(2, 3)), dense)
    assert_pill_of(sparse.BCOO.fromdense(dense, n_batch=1), dense)
    assert_pill_of(sparse.BCSR.fromdense(dense), dense)
    assert_pill_of(scipy.sparse.coo_array((data[:3], (rows[:3], columns[:3]))), dense)


def test_arrays_on_many_devices_and_hosts_count_each_value_once(serve):
    server = serve()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    command = [sys.executable, TRAINER, server.address, coordinator]
    hosts = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [host.wait(60) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()

    whole = np.arange(16.0).reshape(4, 4)
    for rank in range(2):
        rows = {row["tensor"]: row for row in server.pills("--rank", str(rank))}
        for name in "local_rows", "local_replicas", "replicas", "columns", "tapped":
            assert_pill(rows[name], whole)
        for name in "rows", "blocks":
            assert_pill(rows[name], whole[2 * rank : 2 * rank + 2])
