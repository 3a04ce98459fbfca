"""The promises of docs/faults.md about a server that is killed, stopped or cannot write."""

import itertools
import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from math import inf, nan
from pathlib import Path

import grpc
import pytest
import wire
from conftest import HEALTHPILL, wait_until
from wire import LOG, SEND_EVENTS, metadata, scalar, tensor

from healthpill.v1.collector_pb2 import Acknowledgement, Batch

GRAPH = wire.graph(x=["Softmax"], log=["Log", "x"], loss=["Sum", "log"])
EventReply = wire.message_class("EventReply")
GATE = EventReply.DebugOpStateChange


def step_of(number, x=1.0, log=0.0):
    return metadata(number), tensor("x", [x]), tensor("log", [log]), tensor("loss", log)


def gates(reply):
    changes = EventReply.FromString(reply).debug_op_state_changes
    return {gate.node_name: gate.state for gate in changes}


def batch_of(step, width=1, rank=0):
    tensors = [scalar(f"t{order}", step + order) for order in range(width)]
    trainer = {"run": "native", "rank": rank, "id": "one process"}
    return Batch(trainer=trainer, steps=[{"number": step, "tensors": tensors}]).SerializeToString()


def try_to_serve(logdir, binary=HEALTHPILL, **options):
    """Returns what a server that must not start says."""
    command = [binary, "serve", "--logdir", logdir, "--port", "0", "--debugger_port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=20, **options)
    assert result.returncode == 2, result.stderr
    return result.stderr


def test_kill_9_under_load_loses_and_doubles_nothing_that_was_acknowledged(serve, tmp_path):
    width = 40
    generator = random.Random(0)
    acknowledged = {0: 0, 1: 0}  # How many steps, by native rank.
    session_steps, ended = itertools.count(), []

    def log_natively(server, rank):
        first = acknowledged[rank]
        batches = (batch_of(step, width, rank) for step in itertools.count(first))
        with wire.connect(server) as channel, suppress(grpc.RpcError):
            for reply in channel.stream_stream(LOG)(batches):
                acknowledged[rank] = first + Acknowledgement.FromString(reply).stored_batches

    def run_session(server):
        with suppress(ConnectionError):
            for step in session_steps:
                tensors = [tensor(f"t{order}", step + order) for order in range(width)]
                wire.run_step(server.port, metadata(step), *tensors)
                ended.append(step)

    for _ in range(50):
        # The first of these are killed while they create the store, the others while they recover.
        command = [HEALTHPILL, "serve", "--logdir", tmp_path / "logs", "--port", "0"]
        with subprocess.Popen([*command, "--debugger_port", "0"], stdout=subprocess.PIPE) as early:
            time.sleep(generator.uniform(0, 0.03))
            early.kill()
        server = serve("--run", "session")
        with ThreadPoolExecutor(3) as pool:
            loads = [pool.submit(log_natively, server, rank) for rank in acknowledged]
            loads.append(pool.submit(run_session, server))
            before = len(ended)
            wait_until(lambda before=before: len(ended) > before)
            time.sleep(generator.uniform(0, 0.1))
            server.kill()
        for load in loads:
            load.result()
        assert server.command("runs").returncode == 0

    wire.assert_sound(server)
    assert wire.query(server, "SELECT attempt FROM attempts") == [(0,)] * 3
    assert wire.query(server, 'SELECT * FROM records WHERE mean IS NOT step + "order"') == []
    steps = "SELECT run, rank, step, records FROM steps JOIN attempts ON id = attempt_id"
    stored = set(wire.query(server, steps))
    assert stored >= {("session", 0, step, width) for step in ended}
    for rank, count in acknowledged.items():
        assert count > 50
        assert stored >= {("native", rank, step, width) for step in range(count)}
    assert max(records for *_, records in stored) == width


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_restarted_server_resets_the_gates_and_diagnoses_with_the_old_graph(serve, stop):
    server = serve("--watch", "^x$")
    reply, _ = wire.send_events(server, GRAPH, *step_of(0))
    assert gates(reply) == {b"x": GATE.READ_ONLY, b"log": GATE.DISABLED, b"loss": GATE.DISABLED}
    server.process.send_signal(stop)
    server.process.communicate()

    server = serve(port=server.port)
    (reply,) = wire.send_events(server, *step_of(1))
    assert gates(reply) == dict.fromkeys([b"x", b"log", b"loss"], GATE.READ_ONLY)
    wire.send_events(server, *step_of(2, x=0, log=-inf))
    assert len({(row["run"], row["attempt"]) for row in server.pills()}) == 1
    origin = server.diagnose()["origin"]
    assert (origin["step"], origin["why"]) == (2, "the log of a zero")


@pytest.mark.parametrize("full", [False, True], ids=["room", "full disk"])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_a_signal_waits_for_no_client_and_stores_what_has_come(serve, stop, full):
    server = serve("--ranks", "8", "--break_on", "nan")
    with ExitStack() as stack:

        def hold(client):
            return stack.enter_context(closing(client))

        paused = hold(wire.Stream(server, SEND_EVENTS, GRAPH, metadata(0), tensor("x", [nan])))
        server.paused()
        native = hold(wire.Stream(server, LOG, batch_of(0)))
        next(native.replies)
        wait_until(lambda: len(server.pills()) == 2)
        hold(wire.http_socket(server, b"GET /healthz HTTP/1.1\r\nHo"))
        hold(wire.http_socket(server, b"POST /page/map HTTP/1.1\r\nContent-Length: 9\r\n\r\n["))
        wire.set_disk_full(server, full)
        for address in server.addresses[1:]:
            deaf = hold(wire.Socket(int(address.rpartition(":")[2])))
            events = wire.framed(metadata(0), tensor("whole", 1), tensor("cut", [1] * 99))
            deaf.send(deaf.open(SEND_EVENTS), events[:-9])
            while not deaf.replies:
                deaf.read()

        began = time.monotonic()
        server.process.send_signal(stop)
        assert server.process.wait(wire.PATIENCE) == 0
        # Two seconds are promised. Waiting for HTTP, the disk or each port in turn takes longer.
        assert time.monotonic() - began < 3.5
        assert len(list(itertools.islice(paused.replies, 3))) == 3  # The last one releases it.

    wire.assert_sound(server)
    assert len(server.pills("--tensor", "^whole$")) == (0 if full else 7)
    assert server.log().count("were never stored") == (7 if full else 0)


def test_on_a_full_disk_training_wins_and_the_gap_is_recorded(serve):
    server = serve("--run", "session")
    wire.call(server, LOG, [batch_of(0)])
    wire.set_disk_full(server, True)
    for step in range(20):
        events = [GRAPH] * (step == 0) + [*step_of(step)]
        assert len(wire.send_events(server, *events)) == len(events) - 3
    native = wire.Stream(server, LOG, batch_of(1))
    with closing(native), pytest.raises(grpc.RpcError, match="cannot write") as refusal:
        next(native.replies)
    assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
    assert server.log().count("the store cannot write") == 1
    assert "\nhealthpill_discarded_records_total 60\n" in wire.http(server, "/metrics")[1]
    assert [row["run"] for row in server.pills()] == ["native"]

    wire.set_disk_full(server, False)
    gap = "discarded 60 records from step 0 to step 19"
    wait_until(lambda: gap in server.command("runs").stdout)
    assert "writing again" not in server.log()  # A full disk may have had room for that.
    wire.call(server, LOG, [batch_of(1)])
    assert server.log().count("writing again") == 1
    assert server.diagnose("--run", "native")["discarded"] is None
    assert [row["step"] for row in server.pills("--run", "native")] == [0, 1]
    wire.send_events(server, *step_of(20))
    wire.send_events(server, *step_of(21, x=0, log=-inf))
    diagnosis = server.diagnose("--run", "session")
    assert diagnosis["discarded"].items() >= {("records", 60), ("last_step", 19)}
    assert diagnosis["origin"]["why"] == "the log of a zero"  # The graph came during the gap.
    wire.assert_sound(server)


def test_a_disk_that_is_full_for_a_moment_loses_nothing(serve):
    server = serve()
    wire.set_disk_full(server, True)
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(wire.send_events, server, *step_of(0))
        wait_until(lambda: "cannot write" in server.log())
        wire.set_disk_full(server, False)
    step.result()
    assert len(server.pills()) == 3
    assert server.diagnose()["discarded"] is None


def test_a_store_that_could_not_be_created_is_created_later(serve, tmp_path):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    assert "healthpill.db" in try_to_serve(tmp_path / "logs", preexec_fn=fill_disk)
    server = serve()
    wire.send_events(server, *step_of(0))
    assert len(server.pills()) == 3


@pytest.mark.parametrize("locked", ["*", "healthpill.db*", "healthpill.db"])
def test_a_read_only_store_is_refused_for_writing_and_still_read(serve, locked):
    server = serve()
    wire.send_events(server, *step_of(0))
    server.kill()
    user = {"user": "nobody"} if os.getuid() == 0 else {}  # Root may write anywhere.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        binary = shutil.copy(HEALTHPILL, folder)
        logdir = shutil.copytree(server.logdir, Path(folder, "logs?50%#"))
        for file in logdir.iterdir():
            file.chmod(0o444 if file.match(locked) else 0o666)
        logdir.chmod(0o555)
        for target in (logdir, logdir / "new"):
            message = try_to_serve(target, binary, **user)
            assert str(target) in message
            assert "--logdir" in message
        pills = [binary, "pills", "--format", "jsonl", "--logdir", logdir]
        assert len(subprocess.check_output(pills, **user).splitlines()) == 3
        logdir.chmod(0o755)
        (logdir / "healthpill.db-shm").unlink()  # Backups often leave it out.
        logdir.chmod(0o555)
        assert len(subprocess.check_output(pills, **user).splitlines()) == 3


def test_a_second_server_is_refused_and_the_first_goes_on(serve):
    server = serve()
    assert f'another healthpill is writing to "{server.logdir}"' in try_to_serve(server.logdir)
    wire.send_events(server, *step_of(0))
    assert len(server.pills()) == 3


def test_a_newer_store_is_refused_and_left_as_it_is(serve):
    server = serve("--run", "old")
    wire.send_events(server, *step_of(0))
    server.kill()
    file = server.logdir / "healthpill.db"
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA user_version = 99")
    before = file.read_bytes()
    assert "has format 99" in try_to_serve(server.logdir)
    for command in (["runs"], ["pills"], ["diagnose"], ["delete", "old"]):
        result = server.command(*command)
        assert (result.returncode, "upgrade healthpill" in result.stderr) == (2, True)
    assert file.read_bytes() == before


@pytest.mark.parametrize(("name", "magic"), [("NFS", 0x6969), ("Lustre", 0x0BD00BD0), ("", 0xEF53)])
def test_a_logdir_on_the_network_gets_a_warning(serve, preloading, name, magic):
    source = f"""#include <sys/vfs.h>
        int statfs(const char* path, struct statfs* out) {{ out->f_type = {magic}; return 0; }}"""
    log = serve(env=preloading(source)).log()
    assert f"is on {name}," in log if name else "a local disk" not in log
