"""Clients that vanish, stall or come again and again cost no lasting memory and delay nobody."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from math import inf
from pathlib import Path

import numpy as np
import pytest
import wire
from conftest import wait_until
from wire import LOG, MIB, SEND_EVENTS, framed, metadata, scalar, tensor

from healthpill.v1.collector_pb2 import Batch

STEPS = int(os.environ.get("HEALTHPILL_TEST_CONNECTIONS", "10000"))


def assert_others_are_served(server):
    wire.send_events(server, metadata(0, grpc_path="/polite/rank0"), tensor("x", 1))
    trainer = {"run": "polite", "rank": 1}
    wire.send_batches(server, {"trainer": trainer, "steps": [{"tensors": [scalar("x", 1)]}]})
    assert {row["rank"] for row in server.pills("--run", "polite")} == {0, 1}
    assert wire.http(server, "/healthz") == (200, "ok\n")


def half_a_message(rank):
    events = framed(metadata(0, grpc_path=f"/rude/rank{rank}"), tensor("x", np.ones(4 * MIB)))
    return SEND_EVENTS, events[: 8 * MIB]


def half_a_tensor(rank):
    chunks = [tensor("x", np.ones(MIB), [4 * MIB], index, chunks=4) for index in (0, 1)]
    return SEND_EVENTS, framed(metadata(0, grpc_path=f"/rude/rank{rank}"), *chunks)


def half_a_graph(rank):
    chunks = [wire.graph_chunk(bytes(4 * MIB), index, chunks=4) for index in (0, 1)]
    return SEND_EVENTS, framed(*chunks)


def half_a_native_tensor(rank):
    half = scalar("x", 0, shape=[4 * MIB], continues=True) | {"data": bytes(8 * MIB)}
    batch = Batch(trainer={"run": "rude", "rank": rank}, steps=[{"tensors": [half]}])
    return LOG, framed(batch.SerializeToString())


@pytest.mark.parametrize(
    "send", [half_a_message, half_a_tensor, half_a_graph, half_a_native_tensor]
)
def test_clients_that_stall_and_then_vanish_give_their_memory_back(serve, send):
    server = serve()
    assert_others_are_served(server)
    memory, descriptors = wire.memory(server), wire.descriptors(server)
    for _ in range(2):
        with ExitStack() as stack:
            for rank in range(16):
                method, data = send(rank)
                client = stack.enter_context(closing(wire.Socket(server.port)))
                client.send(client.open(method), data)
            assert_others_are_served(server)
        wait_until(lambda: wire.descriptors(server) <= descriptors + 4)
    wait_until(lambda: wire.memory(server) < memory + 48 * MIB)
    assert wire.query(server, "SELECT DISTINCT run FROM tensors") == [("polite",)]
    if send is half_a_tensor:
        assert "the stream ended after" in server.command("runs").stdout


@pytest.mark.parametrize("method", [SEND_EVENTS, LOG], ids=["tensorflow", "native"])
def test_a_client_that_never_reads_holds_up_only_itself(serve, method):
    server = serve()
    assert_others_are_served(server)
    memory, descriptors = wire.memory(server), wire.descriptors(server)
    # Each reply is larger than the window, which this client never opens again.
    if method == LOG:
        tensors = [{"name": "x" * 100}] * 1000
        message = Batch(trainer={"run": "deaf"}, steps=[{"tensors": tensors}]).SerializeToString()
    else:
        message = wire.graph(**{f"{number:0100}": ["Add"] for number in range(1000)})
    with closing(wire.Socket(server.port, patience=1)) as deaf:
        stream = deaf.open(method)
        sent = 0
        with suppress(TimeoutError):
            while sent < 256 * MIB:
                deaf.send(stream, framed(message))
                sent += len(message)
        assert sent < 32 * MIB
        assert_others_are_served(server)
        assert wire.memory(server) < memory + 48 * MIB
    wait_until(lambda: wire.descriptors(server) <= descriptors + 4)


def test_idle_connections_hold_up_nobody(serve):
    wire.allow_many_sockets()
    server = serve()
    assert_others_are_served(server)
    descriptors = wire.descriptors(server)
    with ExitStack() as stack:
        for number in range(1200):  # More than select() can watch.
            idle = stack.enter_context(closing(wire.Socket(server.port)))
            if number % 2:
                idle.send(idle.open(LOG if number % 20 == 1 else SEND_EVENTS), b"")
        wait_until(lambda: wire.descriptors(server) > 1200)
        for _ in range(100):
            stack.enter_context(wire.http_socket(server, b"GET /hea"))
        assert_others_are_served(server)
    wait_until(lambda: wire.descriptors(server) <= descriptors + 4)


def test_slow_http_clients_make_way_when_there_are_too_many(serve):
    wire.allow_many_sockets()
    server = serve()
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        slow = [stack.enter_context(wire.http_socket(server, b"GET /")) for _ in range(600)]
        answer = pool.submit(wire.http, server, "/healthz")
        while not answer.done():
            for client in slow:
                with suppress(OSError):
                    client.send(b"x")
            time.sleep(0.2)
    assert answer.result() == (200, "ok\n")


def test_the_kernel_probes_an_idle_trainers_host_within_a_minute(serve):
    server = serve()

    def seconds_until_probes():
        tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
        rows = [
            row.split()
            for table in filter(Path.exists, tables)
            for row in table.read_text().splitlines()
        ]
        timers = [row[5] for row in rows if row[1].endswith(f":{server.port:04X}")]
        return [int(timer[3:], 16) / 100 for timer in timers if timer.startswith("02:")]

    with closing(wire.Socket(server.port)):
        wait_until(seconds_until_probes)
        assert max(seconds_until_probes()) <= 60


def test_a_connection_for_each_step_leaves_memory_and_descriptors_flat(serve):
    server = serve()
    graph = wire.graph(mask=["Select"], softmax=["Softmax", "mask"], loss=["Sum", "softmax"])
    # The mask makes the live diagnosis follow the run.
    tensors = tensor("mask", [1, -inf]), tensor("softmax", [1, 0]), tensor("loss", 1)
    wire.run_step(server.port, graph, metadata(0), *tensors)
    samples = []
    for step in range(1, STEPS + 1):
        wire.run_step(server.port, metadata(step), *tensors)
        if step % (STEPS // 10) == 0:
            samples.append((wire.memory(server), wire.descriptors(server)))
    print("memory and descriptors:", samples)
    memory, descriptors = zip(*samples, strict=True)
    assert max(descriptors) <= min(descriptors) + 4
    # The writer's and the reader's page caches fill first, and have 2 MB each.
    assert memory[-1] < memory[1] + 6 * MIB
    diagnosis = server.diagnose()
    assert (diagnosis["verdict"], diagnosis["records"]) == ("healthy", 3 * (STEPS + 1))
