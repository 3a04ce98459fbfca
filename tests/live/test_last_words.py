"""What is known of a trainer that is killed."""

import math
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from conftest import wait_until
from programs import run_program

import healthpill


@pytest.fixture(params=["files", "server"])
def store(request, files, serve):
    if request.param == "files":
        files.variables = {"HEALTHPILL_LOGDIR": str(files.logdir)}
        return files
    server = serve()
    server.variables = {"HEALTHPILL_ADDRESS": server.address}
    return server


def last_headline(store):
    wait_until(lambda: store.diagnose()["stopped"])
    return store.diagnose()["report"]["headline"]


@pytest.mark.parametrize("how", ["SIGKILL logged", "SIGKILL unlogged", "SIGTERM logged"])
def test_a_trainer_that_is_killed_at_its_nan_has_told_of_it(store, tmp_path, how):
    status = -getattr(signal, how.split()[0])
    run_program(f"killed {how}", tmp_path, status, **store.variables)
    assert last_headline(store) == (
        "Run killed went wrong at step 5, on rank 0, which stopped without closing."
    )
    assert store.diagnose()["origin"]["why"] == "bad input data"
    if hasattr(store, "log"):
        wait_until(lambda: "went wrong at step 5" in store.log())


def test_sigterm_sends_even_the_steps_that_were_held_back(store, tmp_path):
    run_program("killed SIGTERM healthy", tmp_path, -signal.SIGTERM, **store.variables)
    assert last_headline(store).startswith(
        "Run killed is healthy before step 5, which began, showed no loss and never ended; "
        "rank 0 stopped without closing: 6 steps"
    )
    assert "stopped without closing" in store.command("runs").stdout


def terminated(files, before, after):
    """The exit status and output of a trainer that gets SIGTERM once it has printed a line."""
    code = "import ctypes, healthpill, os, signal, sys, time\n" + before
    code += "\nclient = healthpill.Client()\nclient.log(7, {'x': 1.0})\n" + textwrap.dedent(after)
    environment = os.environ | {"HEALTHPILL_LOGDIR": str(files.logdir)}
    command = [sys.executable, "-uc", code]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        process.terminate()
        return process.wait(20), process.stdout.read()


def test_the_users_handler_runs_after_the_flush(files):
    handler = "signal.signal(signal.SIGTERM, lambda *_: (print('mine'), os._exit(3)))"
    assert terminated(files, handler, "print(); time.sleep(60)") == (3, "mine\n")
    assert [row["step"] for row in files.pills()] == [7]


def test_an_ignored_sigterm_stays_ignored(files):
    ignore = "signal.signal(signal.SIGTERM, signal.SIG_IGN)"
    assert terminated(files, ignore, "print(); time.sleep(0.5)") == (0, "")


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])
def test_a_trainer_that_hangs_in_native_code_still_dies_even_with_the_gil(files, library):
    hang = f"""
        print(signal.getsignal(signal.SIGTERM))
        libc, mutex = ctypes.{library}(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)"""
    assert terminated(files, "", hang) == (-signal.SIGTERM, "")


def test_a_forked_child_dies_of_sigterm_and_leaves_its_parent_alone(files):
    fork = """
        if (child := os.fork()) == 0:
            time.sleep(60)
        os.kill(child, signal.SIGTERM)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os.write(1, b"\\n%d\\n" % status); time.sleep(60)"""
    assert terminated(files, "", fork) == (-signal.SIGTERM, f"{-signal.SIGTERM}\n")


def test_a_server_that_stops_does_not_call_its_trainers_stopped(serve):
    server = serve()
    client = healthpill.Client(server.address)
    client.log(0, {"x": 1.0})
    assert client.flush()
    server.process.terminate()
    server.process.communicate()
    assert (server.diagnose()["stopped"], server.diagnose()["is_running"]) == ([], True)
    server = serve(port=server.port)
    client.log(1, {"x": 1.0})
    client.close()
    assert (server.diagnose()["stopped"], server.diagnose()["is_running"]) == ([], False)


def test_a_hung_server_is_waited_for_only_once(serve):
    server = serve()
    with healthpill.Client(server.address) as client:
        client.log(0, {"x": 1.0})
        assert client.flush()
        server.process.send_signal(signal.SIGSTOP)
        start = time.monotonic()
        for step in range(1, 21):
            client.log(step, {f"x{step}": math.inf})
        waited = time.monotonic() - start
        server.process.send_signal(signal.SIGCONT)
        assert 1 <= waited < 10
    assert len(server.pills("--bad")) == 20
