"""Past each limit of docs/limits.md comes a refusal that names it, within a cap on memory."""

import contextlib
import itertools
import json
import re
import resource
import socket
from contextlib import closing
from pathlib import Path

import grpc
import pytest
import wire
from conftest import wait_until
from wire import LOG, MIB, SEND_EVENTS, metadata, scalar, tensor

from healthpill.v1.collector_pb2 import Batch

NAME, DIMENSIONS, STREAMS, MESSAGE = 4096, 254, 4096, 256 * MIB
TRAINER = {"run": "native"}
ROOT = Path(__file__).parents[2]


@pytest.fixture
def capped(serve):
    """Starts a server that dies if it takes more than `mib`, and that must work to the end."""
    servers = []

    def start(mib):
        def cap():
            # A thread's stack counts in full, however little of it is used.
            resource.setrlimit(resource.RLIMIT_STACK, (MIB // 4, MIB // 4))
            resource.setrlimit(resource.RLIMIT_DATA, (mib * MIB, mib * MIB))

        servers.append(serve("--run", "session", "--device", "cpu", preexec_fn=cap))
        return servers[-1]

    yield start
    for server in servers:
        wire.send_events(server, metadata(0, grpc_path="/afterwards"), tensor("x", 1))
        assert len(server.pills("--run", "afterwards")) == 1
        print(f"peak memory: {wire.memory(server, 'VmHWM') // MIB} MiB")


def assert_refused(server, *phrases):
    listed, logged = server.command("runs").stdout, server.log()
    for phrase in phrases:
        assert phrase in listed
        assert phrase in logged


def names_in(server):
    return [name for (name,) in wire.query(server, "SELECT name FROM tensors ORDER BY id")]


def assert_ends_with(code, phrase, server, method, messages, **options):
    with pytest.raises(grpc.RpcError, match=phrase) as refusal:
        wire.call(server, method, messages, **options)
    assert refusal.value.code().name == code


def test_the_page_of_limits_has_every_constant():
    constants = re.findall(r"constexpr \w+ (k\w+)", (ROOT / "service/model/limits.h").read_text())
    assert set(re.findall(r"`(k[A-Z]\w+)`", (ROOT / "docs/limits.md").read_text())) == {*constants}


def test_tensorflows_names_and_shapes(capped):
    server = capped(128)
    longest = "n" * (NAME - len(":0:DebugIdentity"))
    wire.send_events(
        server,
        metadata(0),
        tensor(longest + "n", 1),
        tensor("far", 1, device="d" * (NAME + 1)),
        tensor("deep", 1, shape=[1] * (DIMENSIONS + 1)),
        tensor("deeper", 1, shape=[1] * 1_000_000),
        tensor("n" * 32 * MIB, 1),
        tensor(longest, 1, shape=[1] * DIMENSIONS, device="d" * NAME),
    )
    assert names_in(server) == [longest + ":0"]
    assert_refused(server, f"limit of {NAME}", f"limit of {DIMENSIONS} dimensions")
    assert server.diagnose()["rejects"] == 5
    assert len(server.log()) < 10_000


def test_native_names_and_shapes(capped):
    server = capped(128)
    tensors = [
        scalar("n" * (NAME + 1), 1),
        scalar("far", 1, device="d" * (NAME + 1)),
        scalar("deep", 1, shape=[1] * (DIMENSIONS + 1)),
        scalar("n" * NAME, 1, shape=[1] * DIMENSIONS, device="d" * NAME),
    ]
    (answer,) = wire.send_batches(server, {"trainer": TRAINER, "steps": [{"tensors": tensors}]})
    for refusal, limit in zip(answer.refusals, [NAME, NAME, DIMENSIONS], strict=True):
        assert str(limit) in refusal.reason
    assert names_in(server) == ["n" * NAME]
    batch = Batch(trainer={"run": "r" * (NAME + 1)}).SerializeToString()
    assert_ends_with("INVALID_ARGUMENT", f"limit of {NAME}", server, LOG, [batch])


def test_an_acknowledgement_lists_only_the_first_refusals(capped):
    server = capped(128)
    tensors = [{"name": f"{number}" + "n" * 1000, "dtype": "unknown"} for number in range(5000)]
    (answer,) = wire.send_batches(server, {"trainer": TRAINER, "steps": [{"tensors": tensors}]})
    assert len(answer.refusals) == 100
    assert wire.query(server, "SELECT count(*) FROM rejects") == [(5000,)]


def test_metadata_that_is_long_or_deep_is_answered(capped):
    server = capped(128)
    deep = json.loads("[" * 40 + "]" * 40)
    events = metadata(0), metadata(1, input_names=["x" * 4 * MIB]), metadata(2, more=deep)
    assert len(wire.send_events(server, *events)) == 3
    assert_refused(server, f"limit of {4 * MIB}", "limit of 32 levels")


def test_chunks_in_flight(capped):
    server = capped(128)
    halves = [
        [tensor(f"t{number}", [1], shape=[2], index=index, chunks=2) for number in range(5000)]
        for index in (0, 1)
    ]
    wire.run_step(server.port, metadata(0), *halves[0], *halves[1][-1024:])
    assert names_in(server) == [f"t{number}:0" for number in range(5000)][-1024:]
    assert_refused(server, "limit of 1024 unfinished tensors")


def test_distinct_tensors(capped):
    server = capped(512)
    names = [f"{number:07}" for number in range(1_000_001)] + ["0000000"]
    batches = [{"trainer": TRAINER}]
    for step, first in enumerate(range(0, len(names), 50_000)):
        tensors = ({"name": name, "dtype": "int8"} for name in names[first : first + 50_000])
        batches.append({"steps": [{"number": step, "tensors": tensors}]})
    (refusal,) = [each for ack in wire.send_batches(server, *batches) for each in ack.refusals]
    assert refusal.tensor == "1000000"
    assert_refused(server, "limit of 1000000 distinct tensors")
    assert wire.query(server, "SELECT sum(records) FROM steps") == [(1_000_001,)]


def test_tensorflows_streams(capped):
    server = capped(512)
    with closing(wire.Socket(server.port)) as crowd:
        for rank in range(STREAMS):
            events = wire.framed(metadata(0, grpc_path=f"/crowd/rank{rank}"))
            crowd.send(crowd.open(SEND_EVENTS), events)
        while crowd.replies < STREAMS:
            crowd.read()
        assert len(wire.send_events(server, metadata(0), tensor("late", 1))) == 1
        assert_refused(server, f"limit of {STREAMS} open streams")
        crowd.finish(1, wire.framed(tensor("early", 1)))
        wire.send_events(server, metadata(1), tensor("admitted", 1))
    assert names_in(server) == ["early:0", "admitted:0"]
    ended = "SELECT count(*) FROM steps WHERE ended"
    wait_until(lambda: wire.query(server, ended)[0][0] > STREAMS)


def test_native_streams(capped):
    server = capped(2048)
    batch = Batch(trainer={"run": "crowd", "id": "one process"}).SerializeToString()
    with closing(wire.Socket(server.port)) as crowd:
        for count in range(1, STREAMS + 1):
            crowd.send(crowd.open(LOG), wire.framed(batch))
            while crowd.replies < count - 256:
                crowd.read()
        while crowd.replies < STREAMS:
            crowd.read()
        assert_ends_with("RESOURCE_EXHAUSTED", f"limit of {STREAMS} open", server, LOG, [batch])
        crowd.finish(1)
        assert len(wire.call(server, LOG, [batch])) == 1


def test_graphs(capped):
    server = capped(128)
    unfinished = [wire.graph_chunk(b"", chunks=2, key=key) for key in range(65)]
    swelling = wire.graph_chunk(b"\n\0" * 4 * MIB)  # Empty nodes.
    long_name = wire.graph(**{"n" * (NAME + 1): ["Add"]})
    assert len(wire.send_events(server, swelling, long_name, *unfinished, metadata(0))) == 3
    assert_refused(
        server, "limit of 64 that may be unfinished", f"limit of {NAME}", "would expand past"
    )


def test_a_graph_that_never_ends(capped):
    server = capped(4096)
    piece = bytes(8 * MIB)
    chunks = (wire.graph_chunk(piece, index, 130) for index in range(130))
    assert len(wire.call(server, SEND_EVENTS, itertools.chain(chunks, [metadata(0)]))) == 2
    assert_refused(server, f"limit of {1024 * MIB} bytes")
    assert wire.memory(server) < 128 * MIB


def test_source_files(capped):
    server = capped(384)
    texts = {"long.py": "#" * (16 * MIB + 1), "fits.py": "#" * 16 * MIB}
    files = [{"file_path": path.encode(), "lines": [text.encode()]} for path, text in texts.items()]
    request = wire.encode("DebuggedSourceFiles", source_files=files)
    wire.call(server, "/tensorflow.EventListener/SendSourceFiles", [request])
    wire.send_events(server, metadata(0))
    assert_refused(server, f"limit of {16 * MIB}")

    files = [{"path": path, "text": text} for path, text in texts.items()]
    (answer,) = wire.send_batches(server, {"trainer": TRAINER, "source_files": files})
    assert [f"limit of {16 * MIB}" in refusal.reason for refusal in answer.refusals] == [True]
    assert wire.query(server, "SELECT path FROM sources") == [("fits.py",)] * 2


@pytest.mark.parametrize("method", [SEND_EVENTS, LOG], ids=["tensorflow", "native"])
def test_message_size(capped, method):
    server = capped(512)
    assert_ends_with("RESOURCE_EXHAUSTED", str(MESSAGE), server, method, [bytes(MESSAGE + 1)])


@pytest.mark.parametrize("method", [SEND_EVENTS, LOG], ids=["tensorflow", "native"])
def test_a_compressed_message_is_not_inflated(capped, method):
    server = capped(64)
    gzip = grpc.Compression.Gzip
    assert_ends_with("UNIMPLEMENTED", "gzip", server, method, [bytes(64 * MIB)], compression=gzip)


def test_a_batch_of_millions_of_empty_tensors(capped):
    server = capped(512)
    tensors = b"\x12\0" * (8 * MIB - 1)
    batch = Batch(trainer=TRAINER).SerializeToString() + b"\x12\xfe\xff\xff\x07" + tensors
    assert_ends_with("RESOURCE_EXHAUSTED", "limit of", server, LOG, [batch])


def test_a_native_batch_that_cannot_be_parsed_ends_its_stream(capped):
    server = capped(128)
    for batch in (b"\x12\x7f", b"\x12\x7f" * MIB):
        assert_ends_with("INVALID_ARGUMENT", "well-formed Batch", server, LOG, [batch])


def test_endless_http_headers_end_their_connection(capped):
    server = capped(128)
    address = server.url.removeprefix("http://").split(":")
    for chunk in (b"a: b\r\n" * (MIB // 6), b"a" * MIB):
        with socket.create_connection(address, timeout=5) as client:
            # The kernel may take minutes to reset a sender that nobody reads any more.
            with pytest.raises((ConnectionError, TimeoutError)):
                list(map(client.sendall, [b"GET / HTTP/1.1\r\n", *[chunk] * 200]))
            with contextlib.suppress(ConnectionError):
                while client.recv(MIB):
                    pass
    assert wire.http(server, "/api/debugger/clear", b"{}")[0] == 200


def test_http_bodies_and_expressions(capped):
    server = capped(128)
    assert wire.http(server, "/api/debugger/clear", b"{}".ljust(16 * MIB))[0] == 200
    for size in (16 * MIB + 1, 200 * MIB):
        status, text = wire.http(server, "/api/debugger/clear", b"{}".ljust(size))
        assert (status, f"limit of {16 * MIB}" in text) == (413, True)
    body = json.dumps({"until": "nan in " + "x" * 8192}).encode()
    status, text = wire.http(server, "/api/debugger/continue", body)
    assert (status, "limit of 8192" in text) == (400, True)
