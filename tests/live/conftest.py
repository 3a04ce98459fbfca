import gc
import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

HEALTHPILL = os.environ.get("HEALTHPILL") or Path(__file__).parents[2] / "build/bin/healthpill"

# Tests share the cores, and an OpenMP thread that spins holds up the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# One that started last would leave the other workers idle.
SLOWEST_FILES = {
    "test_cases.py",
    "test_emulated_gpu.py",
    "test_gpu_bundle.py",
    "test_long_runs.py",
    "test_manual.py",
    "test_replay.py",
    "test_stacks.py",
    "test_torch_compile.py",
    "test_torch_distributed.py",
    "test_unchanged.py",
    "test_watch.py",
}


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


def pytest_collection_finish():
    """The frameworks are imported by now. Without this, each garbage collection and each search
    for an optimizer would walk all their objects."""
    gc.freeze()


class Logdir:
    """What the commands that read say of a folder."""

    def __init__(self, logdir):
        self.logdir = logdir

    def command(self, *arguments):
        command = [HEALTHPILL, *arguments, "--logdir", self.logdir]
        return subprocess.run(command, capture_output=True, text=True)

    def pills(self, *flags):
        result = self.command("pills", "--format", "jsonl", *flags)
        assert result.returncode == 0, result.stderr
        assert "got no record" not in result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    def diagnose(self, *flags):
        return json.loads(self.command("diagnose", "--format", "json", *flags).stdout)


class Server(Logdir):
    """A real `healthpill serve` process on loopback. Other keyword arguments go to Popen."""

    def __init__(self, logdir, flags=(), port=0, port_flag="--debugger_port", **popen):
        super().__init__(logdir)
        self._log = logdir.parent / "server.log"
        ports = ["--port", "0", port_flag, str(port)]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [HEALTHPILL, "serve", "--logdir", logdir, *ports, *flags],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                **popen,
            )
        self.banner = ""
        while "healthpill pills" not in self.banner:
            line = self.process.stdout.readline()
            assert line, self.log()
            self.banner += line
        self.addresses = re.findall(r"grpc://(\S+)", self.banner)
        self.address = self.addresses[0]
        tls = re.search(r"grpcs://\S+", self.banner)
        self.tls_address = tls and tls[0]
        page = re.search(r"(https?://\S+)/(?:\?token=(\S+))?\n", self.banner)
        self.url, self.made_up_token = page.groups()
        self.port = int(self.address.rpartition(":")[2])

    def log(self):
        return self._log.read_text()

    def debug(self, *arguments):
        """Runs `healthpill debug`, and returns what it prints."""
        command = [HEALTHPILL, "debug", *arguments, "--server", self.url]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def paused(self, *flags):
        """Waits until a trainer is."""
        return json.loads(self.debug("wait", "--format", "json", *flags))["paused"]

    def kill(self):
        self.process.kill()
        self.process.communicate()


def run(*arguments, **variables):
    return subprocess.run(
        [HEALTHPILL, *arguments],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
        start_new_session=True,  # So that it has no terminal to ask.
    )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def send(server, batch, token=""):
    """One batch of the native API, as a dict."""
    # Not before a test needs them: the package chooses how gRPC starts.
    import grpc

    from healthpill.v1.collector_pb2 import Acknowledgement, Batch

    with grpc.insecure_channel(server.address) as channel:
        log = channel.stream_stream(
            "/healthpill.v1.Collector/Log", Batch.SerializeToString, Acknowledgement.FromString
        )
        metadata = [("authorization", f"Bearer {token}")] if token else []
        (answer,) = log(iter([Batch(**{"trainer": {}} | batch)]), metadata=metadata, timeout=20)
    return answer


@pytest.fixture
def serve(tmp_path):
    """Starts servers, all on one store."""
    servers = []

    def start(*flags, **options):
        servers.append(Server(tmp_path / "logs", flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        if server.process.returncode is None:
            server.kill()


@pytest.fixture
def files(tmp_path):
    """A folder for ranks' files."""
    return Logdir(tmp_path / "logs")


@pytest.fixture
def preloading(tmp_path):
    """Gives an environment in which these C functions replace the system's."""

    def compile_(source):
        command = ["cc", "-shared", "-fPIC", "-xc", "-o", tmp_path / "preload.so", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return os.environ | {"LD_PRELOAD": str(tmp_path / "preload.so")}

    return compile_


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path="/usr/bin/chromium")


@pytest.fixture(scope="session")
def docs():
    """The text of all the pages."""
    return "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
