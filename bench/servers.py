"""Starts the servers that are compared, and aims the load generator at them."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

BENCH = Path(__file__).parent
BUILD = BENCH.parent / "build"
HEALTHPILL = BUILD / "bin/healthpill"


@dataclass(frozen=True)
class Load:
    tensors: int
    bytes: int
    seconds: float


@dataclass(frozen=True)
class Server:
    address: str
    pid: int
    logdir: str | None = None

    def load(self, size: str, seconds: float, streams: int = 1) -> Load:
        before = self.stored_records()
        flags = ["--bytes", size, "--seconds", str(seconds), "--streams", str(streams)]
        sent = Load(**json.loads(output_of(BUILD / "bench/load", self.address, *flags)))
        if self.logdir and self.stored_records() - before != sent.tensors:
            raise RuntimeError(f"{sent.tensors} tensors were sent, and not all were stored")
        return sent

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) / 1024

    def stored_records(self) -> int:
        runs = output_of(HEALTHPILL, "runs", "--logdir", self.logdir) if self.logdir else ""
        return sum(int(line.split()[4]) for line in runs.splitlines()[1:])


def output_of(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


@contextmanager
def _running(
    *command: str | Path, logdir: str | None = None, scheme: str = "grpc"
) -> Iterator[Server]:
    pipes = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    with pipes as process:
        try:
            for line in process.stdout or ():
                if address := re.search(rf"{scheme}://(\S+)", line):
                    yield Server(address[1], process.pid, logdir)
                    return
            raise RuntimeError(f"{command[0]} did not start")
        finally:
            process.kill()


@contextmanager
def healthpill(*flags: str) -> Iterator[Server]:
    """On the CPU, with a store on the build's disk."""
    with tempfile.TemporaryDirectory(dir=BUILD) as logdir:
        common = ["--logdir", logdir, "--port", "0", "--debugger_port", "0", "--device", "cpu"]
        with _running(HEALTHPILL, "serve", *common, *flags, logdir=logdir) as server:
            yield server


@contextmanager
def view(logdir: Path) -> Iterator[str]:
    """Gives the page's address."""
    with _running(HEALTHPILL, "view", "--logdir", logdir, "--port", "0", scheme="http") as server:
        yield f"http://{server.address}"


@contextmanager
def discarding() -> Iterator[Server]:
    with _running(BUILD / "bench/discard_server") as server:
        yield server


@contextmanager
def python() -> Iterator[Server]:
    with _running(sys.executable, BENCH / "python_server.py") as server:
        yield server
