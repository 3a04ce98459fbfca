"""Clients that speak the server's protocols by hand, and so can break their rules."""

import json
import queue
import re
import resource
import socket
import sqlite3
import struct
import subprocess
import tempfile
import urllib.error
import urllib.request
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from healthpill.v1.collector_pb2 import Acknowledgement, Batch

MIB = 1 << 20
PATIENCE = 60  # Seconds. Only a hang takes so long.
SEND_EVENTS = "/tensorflow.EventListener/SendEvents"
LOG = "/healthpill.v1.Collector/Log"


def _load_protos():
    """Into a pool of their own, since TensorFlow's have the same names."""
    with tempfile.NamedTemporaryFile() as out:
        files = [f"proto/tensorflow/{name}.proto" for name in ("debug_service", "graph")]
        command = ["protoc", "--include_imports", f"-o{out.name}", *files]
        subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(out.read()).file:
            pool.Add(file)
    return pool


_POOL = _load_protos()


def message_class(name):
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"tensorflow.{name}"))


def encode(name, **fields):
    return message_class(name)(**fields).SerializeToString()


def graph_chunk(piece, index=0, chunks=1, key=0):
    return encode("Event", graph_def=f"{key},cpu,0|{index}|{chunks}|".encode() + piece)


def graph(**nodes):
    """Each node is given as its op and its inputs, and is watched behind a gate."""
    definitions = []
    for name, (op, *inputs) in nodes.items():
        watched = {"key": b"tensor_name", "value": {"s": f"{name}:0".encode()}}
        definitions += [
            {"name": name.encode(), "op": op.encode(), "input": map(str.encode, inputs)},
            {"name": f"__dbg_{name}".encode(), "op": b"DebugIdentity", "attr": [watched]},
        ]
    return graph_chunk(encode("GraphDef", node=definitions))


def metadata(step, **fields):
    text = json.dumps({"session_run_index": step, **fields})
    return encode("Event", log_message={"message": text.encode()})


def tensor(name, values, shape=None, index=0, chunks=1, device="cpu"):
    """A float32 tensor, or one chunk of it."""
    values = np.asarray(values, "<f4")
    dimensions = [{"size": size} for size in (values.shape if shape is None else shape)]
    content = json.dumps({"device": device, "numChunks": chunks, "chunkIndex": index})
    value = {
        "node_name": f"{name}:0:DebugIdentity".encode(),
        "tensor": {
            "dtype": 1,
            "tensor_shape": {"dim": dimensions},
            "tensor_content": values.tobytes(),
        },
        "metadata": {"plugin_data": {"content": content.encode()}},
    }
    return encode("Event", wall_time=1, summary={"value": [value]})


def scalar(name, value, role="ROLE_ACTIVATION", **fields):
    """A tensor of the native API."""
    data = struct.pack("<f", value)
    return {"name": name, "role": role, "dtype": "float32", "data": data, **fields}


def connect(server):
    options = {"grpc.use_local_subchannel_pool": 1, "grpc.enable_http_proxy": 0}
    options["grpc.max_receive_message_length"] = -1
    return grpc.insecure_channel(server.address, list(options.items()))


def call(server, method, messages, **options):
    """Sends a whole stream, and returns its replies. Any status but OK raises."""
    with connect(server) as channel:
        return list(channel.stream_stream(method)(iter(messages), timeout=PATIENCE, **options))


def send_events(server, *events):
    return call(server, SEND_EVENTS, events)


def send_batches(server, *batches):
    batches = [*batches[:-1], *({"closing": True} | last for last in batches[-1:])]
    replies = call(server, LOG, (Batch(**batch).SerializeToString() for batch in batches))
    return [Acknowledgement.FromString(reply) for reply in replies]


class Stream:
    """One that stays open, on a connection of its own."""

    def __init__(self, server, method, *messages):
        self._channel = connect(server)
        self._outbox = queue.SimpleQueue()
        self.send(*messages)
        outbox = iter(self._outbox.get, None)
        self.replies = self._channel.stream_stream(method)(outbox, timeout=PATIENCE)

    def send(self, *messages):
        for message in messages:
            self._outbox.put(message)

    def close(self):
        self._outbox.put(None)
        self._channel.close()


def framed(*messages):
    return b"".join(struct.pack(">BI", 0, len(message)) + message for message in messages)


class Socket:
    """Bare HTTP/2: far quicker to connect than gRPC, and free to stop anywhere."""

    DATA, HEADERS, RESET, SETTINGS, WINDOW_UPDATE = 0, 1, 3, 4, 8
    END_STREAM, END_HEADERS = 1, 4
    FIRST_WINDOW, FRAME_BYTES = 65535, 16384

    def __init__(self, port, patience=PATIENCE):
        self._socket = socket.create_connection(("127.0.0.1", port), patience)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Closing resets the connection, which leaves no port in TIME_WAIT.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._input = self._socket.makefile("rb")
        self._output = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"]
        self._put(self.SETTINGS, 0, 0)
        self._credit = {0: 0}  # By stream, beyond its first window. 0 is the connection.
        self._stream_window = self.FIRST_WINDOW
        self.replies = 0
        self.endings = {}  # The trailers of each stream that the server has ended.

    def open(self, method):
        stream = 2 * len(self._credit) - 1
        self._credit[stream] = 0
        headers = [":method", "POST", ":scheme", "http", ":path", method, ":authority", "localhost"]
        headers += ["content-type", "application/grpc", "te", "trailers"]
        texts = [bytes([len(text)]) + text.encode() for text in headers]
        pairs = zip(texts[::2], texts[1::2], strict=True)
        self._put(self.HEADERS, self.END_HEADERS, stream, b"".join(b"\0" + k + v for k, v in pairs))
        return stream

    def send(self, stream, data, end=False):
        data = memoryview(data)
        while data and stream not in self.endings:
            room = min(
                self._credit[0] + self.FIRST_WINDOW, self._credit[stream] + self._stream_window
            )
            piece = data[: min(room, self.FRAME_BYTES)]
            if not piece:
                self.read()
                continue
            self._put(self.DATA, 0, stream, piece)
            self._credit[0] -= len(piece)
            self._credit[stream] -= len(piece)
            data = data[len(piece) :]
        if end:
            self._put(self.DATA, self.END_STREAM, stream)
        self._flush()

    def finish(self, stream, data=b""):
        self.send(stream, data, end=True)
        while stream not in self.endings:
            self.read()

    def read(self):
        self._flush()
        head = self._input.read(9)
        if len(head) < 9:
            raise ConnectionError("the server has gone")
        kind, flags, stream = struct.unpack(">BBI", head[3:])
        payload = self._input.read(int.from_bytes(head[:3], "big"))
        if kind == self.WINDOW_UPDATE:
            self._credit[stream] += int.from_bytes(payload, "big")
        elif kind == self.SETTINGS and not flags:
            settings = dict(struct.iter_unpack(">HI", payload))
            self._stream_window = settings.get(4, self._stream_window)
            self._put(self.SETTINGS, 1, 0)
        elif kind == self.DATA:
            self.replies += 1
        elif kind == self.RESET or (kind == self.HEADERS and flags & self.END_STREAM):
            self.endings.setdefault(stream, payload)

    def close(self):
        self._input.close()
        self._socket.close()

    def _put(self, kind, flags, stream, payload=b""):
        head = len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream)
        self._output += [head, payload]

    def _flush(self):
        if self._output:
            self._socket.sendall(b"".join(self._output))
            self._output = []


def run_step(port, *events):
    """As Session.run does it: a new connection, and a wait for the stream's end."""
    with closing(Socket(port)) as connection:
        connection.finish(connection.open(SEND_EVENTS), framed(*events))


def http(server, path, body=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(server.url + path, body, {"Content-Type": "application/json"})
    try:
        with opener.open(request, timeout=PATIENCE) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def http_socket(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", int(server.url.split(":")[2])), PATIENCE)
    connection.sendall(sent)
    return connection


def memory(server, field="VmRSS"):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024


def descriptors(server):
    return len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))


def allow_many_sockets():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def set_disk_full(server, full):
    """There stays room for the log, which is a file too, but none for the store."""
    limit = 16384 if full else resource.RLIM_INFINITY
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


def query(server, sql):
    uri = f"file:{server.logdir}/healthpill.db?mode=ro"
    with closing(sqlite3.connect(uri, uri=True, timeout=PATIENCE)) as database:
        return database.execute(sql).fetchall()


def assert_sound(server):
    """The file is whole, and each step's counts are those of its records."""
    assert query(server, "PRAGMA integrity_check") == [("ok",)]
    counted = "SELECT attempt_id, step, count(*) FROM records GROUP BY 1, 2"
    noted = "SELECT attempt_id, step, records FROM steps WHERE records > 0 ORDER BY 1, 2"
    assert query(server, counted) == query(server, noted)
