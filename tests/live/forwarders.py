"""Fixtures and inputs for the tests of forwarders, which have a ClickHouse behind them."""

import json
import math
import re
import shutil
import signal

import pytest
import wire
from chdb_server import Chdb
from clickhouse import ClickHouse
from conftest import Server, run, wait_until
from wire import PATIENCE, scalar

ENGINES = {"debian": ClickHouse, "shards": lambda at: ClickHouse(at, shards=2), "chdb": Chdb}
WIDTH = 20  # Tensors in a step.

on_every_engine = pytest.mark.parametrize("engine", ENGINES)


@pytest.fixture
def no_credentials(monkeypatch):
    for name in ("CLICKHOUSE_USER", "CLICKHOUSE_PASSWORD", "HEALTHPILL_CA_FILE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def engine():
    return "debian"


@pytest.fixture
def database(engine, tmp_path, no_credentials):
    with ENGINES[engine](tmp_path / "clickhouse") as database:
        yield database
    shutil.rmtree(tmp_path / "clickhouse")  # Its many files are slow to remove once on the disk.


@pytest.fixture
def url(database):
    return database.url_of("my-runs", batch_seconds=0.05)


@pytest.fixture
def forward(tmp_path):
    """Starts a node's server."""
    servers = []

    def start(url, *flags, node="a", port=0):
        (tmp_path / node).mkdir(exist_ok=True)
        servers.append(server := Server(tmp_path / node / "logs", ["--store", url, *flags], port))
        return server

    yield start
    for server in servers:
        if server.process.returncode is None:
            server.kill()


def read(url, *arguments):
    result = run(*arguments, "--store", url)
    assert result.returncode == 0, result.stderr
    return result.stdout


def pills(url, *flags):
    return [json.loads(row) for row in read(url, "pills", "--format", "jsonl", *flags).splitlines()]


def settle(*forwarders):
    for forwarder in forwarders:
        wait_until(lambda c=forwarder: "_unsent_bytes 0\n" in wire.http(c, "/metrics")[1])


def terminate(forwarder):
    forwarder.process.send_signal(signal.SIGTERM)
    forwarder.process.communicate(timeout=PATIENCE)
    assert forwarder.process.returncode == 0


def assert_same(url, sqlite, *arguments):
    """Returns what both stores say."""

    def gist(result):
        timeless = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "", result.stdout)
        return timeless.replace(str(sqlite.logdir), "STORE"), result.stderr, result.returncode

    expected = sqlite.command(*arguments)
    assert expected.stdout, expected.stderr
    actual = run(*arguments, "--store", url)
    assert gist(actual) == gist(expected), f"{actual}\n{expected}"
    return expected.stdout


def job(rank, culprit, run="job"):
    """The culprit's `hidden` spikes at step 5 and is infinite at 6, which spoils every weight."""
    steps = []
    for step in range(8):
        hidden = [2, 2, 2, 2, 2, 1e6, math.inf, math.nan][step] if rank == culprit else 2
        tensors = [
            scalar("input", rank + step, wall_time_us=1 + step),
            scalar("hidden", hidden, wall_time_us=1 + step),
            scalar("w", math.nan if step >= 6 else 1, "ROLE_WEIGHT", wall_time_us=1 + step),
            {"name": "sparse", "failure": "it has no dense form"},
        ]
        steps.append({"number": step, "tensors": tensors})
    return {
        "trainer": {"run": run, "rank": rank},
        "steps": steps,
        "nodes": [{"name": "hidden", "op": "Exp", "inputs": ["input"], "file": "m.py", "line": 2}],
        "source_files": [{"path": "m.py", "text": "x = read()\nhidden = exp(x)\n"}],
        "drops": {"steps": rank, "tensors": 3 * rank},
    }


def counting(step):
    tensors = [scalar(f"t{order}", step * WIDTH + order) for order in range(WIDTH)]
    return {"trainer": {"run": "r", "id": "one"}, "steps": [{"number": step, "tensors": tensors}]}


def count(forwarder, steps):
    assert len(wire.send_batches(forwarder, *map(counting, steps))) == len(steps)


def assert_counted(url, steps):
    assert [pill["max"] for pill in pills(url)] == list(range(steps * WIDTH))
    (row,) = (line for line in read(url, "runs").splitlines()[1:] if "without closing" not in line)
    assert row.split()[:6] == ["0", "0", str(steps), f"0..{steps - 1}", str(steps * WIDTH), "0"]
