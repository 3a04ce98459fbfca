"""Nothing is lost or doubled when ClickHouse or a forwarder is killed, stopped or cut off."""

# ruff: noqa: F401, F811 (fixtures are imported)

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wire
from conftest import run, wait_until
from forwarders import (
    WIDTH,
    assert_counted,
    assert_same,
    count,
    counting,
    database,
    engine,
    forward,
    job,
    no_credentials,
    on_every_engine,
    pills,
    read,
    settle,
    terminate,
    url,
)
from wire import PATIENCE

from healthpill.v1.collector_pb2 import Acknowledgement, Batch


@pytest.mark.parametrize("engine", ["debian", "shards"])
def test_clickhouse_killed_under_load_loses_and_doubles_nothing(database, url, forward):
    forwarder, done, acknowledged = forward(url), threading.Event(), [0]

    def train():
        stream = wire.Stream(forwarder, wire.LOG)
        while not done.wait(0.001):
            stream.send(Batch(**counting(acknowledged[0])).SerializeToString())
            acknowledged[0] = Acknowledgement.FromString(next(stream.replies)).stored_batches
        stream.close()

    def stored():
        return int(database.query("SELECT count() FROM `my-runs`.healthpill_records"))

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            for outage in range(1, 4):
                wait_until(lambda rows=acknowledged[0] * WIDTH: stored() > rows)
                database.kill()
                wait_until(lambda steps=acknowledged[0]: acknowledged[0] > steps + 50)
                wait_until(lambda n=outage: forwarder.log().count("Training goes on") >= n)
                database.start()
                wait_until(lambda n=outage: forwarder.log().count("is back") >= n)
        finally:
            done.set()
        training.result()
    settle(forwarder)
    assert_counted(url, acknowledged[0])


def test_a_forwarder_catches_up_across_its_own_restarts(database, url, forward):
    database.kill()
    forwarder = forward(url)
    count(forwarder, range(10))
    forwarder.kill()
    forwarder = forward(url)
    count(forwarder, range(5, 20))
    terminate(forwarder)
    assert re.search(r"\d+ bytes have not reached ClickHouse", forwarder.log())
    assert "does not answer" in run("runs", "--store", url).stderr
    forwarder = forward(url)
    database.start()
    settle(forwarder)
    assert_counted(url, 20)


def test_sigterm_sends_what_is_held(database, forward):
    url = database.url_of("runs", batch_seconds=600)
    forwarder = forward(url)
    count(forwarder, range(10))
    assert pills(url) == []
    terminate(forwarder)
    assert_counted(url, 10)
    assert "have not reached" not in forwarder.log()


@pytest.mark.parametrize("engine", ["debian", "shards"])
def test_a_hung_clickhouse_holds_up_neither_training_nor_sigterm(database, url, forward):
    forwarder = forward(url)
    database.hang()
    count(forwarder, range(10))
    wire.send_batches(forwarder, job(0, culprit=0))  # The live diagnosis will hang too.
    terminate(forwarder)
    assert "stopped answering" in run("runs", "--store", url).stderr
    assert re.search(r"\d+ bytes have not reached ClickHouse", forwarder.log())
    forwarder = forward(url)
    database.kill()
    database.start()
    settle(forwarder)
    read(url, "delete", "job")
    assert_counted(url, 10)


@contextmanager
def losing_an_answer(port):
    """Gives the port of a proxy that loses the answer to a parcel's last insert, once."""
    lost = threading.Event()

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            upstream = HTTPConnection("127.0.0.1", port, PATIENCE)
            upstream.request(self.command, self.path, body)
            with upstream.getresponse() as response:
                answer = response.read()
            upstream.close()
            if "healthpill_attempts" in self.path and not lost.is_set():
                lost.set()
                return
            self.send_response_only(response.status)
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        yield proxy.server_port
        proxy.shutdown()


@on_every_engine
def test_an_insert_whose_answer_is_lost_is_counted_once(database, url, forward, serve):
    sqlite = serve()
    terminate(forward(url))  # It makes the tables, since the proxy is on only one host.
    with losing_an_answer(database.port) as port:
        forwarder = forward(url.replace(f":{database.port}/", f":{port}/"))
        for shard in range(len(database.hosts)):
            database.query("SYSTEM STOP MERGES", shard)
        for server in (sqlite, forwarder):
            wire.send_batches(server, job(0, culprit=0))
        settle(forwarder)
    assert int(database.query("SELECT count() FROM `my-runs`.healthpill_records")) > 8 * 3
    assert_same(url, sqlite, "pills", "--format", "jsonl")
    assert_same(url, sqlite, "diagnose", "--format", "json")
    assert_same(url, sqlite, "runs")
