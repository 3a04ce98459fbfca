"""What stays in a store: thinning, deleting, and the stores of earlier versions."""

import fcntl
import os
import random
import re
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from math import inf, nan

import wire
from conftest import wait_until
from wire import MIB, metadata, scalar, tensor

WIDTH = 50
AROUND = 32  # Steps that stay on each side of a failure, and at the end.


def train(server, run, steps, fails_at=inf, rank=0):
    def step(number):
        value = nan if number >= fails_at else 1 + number / 1e4
        tensors = [scalar("mask", -inf)]
        tensors += [scalar(f"layer{layer}", value) for layer in range(WIDTH - 2)]
        return {"number": number, "tensors": [*tensors, scalar("loss", value)]}

    batches = [{"steps": map(step, steps[at : at + 50])} for at in range(0, len(steps), 50)]
    wire.send_batches(server, {"trainer": {"run": run, "rank": rank, "id": run}}, *batches)


def whole_steps(server, run, rank=0):
    rows = wire.query(
        server,
        "SELECT step, count(*) FROM records JOIN attempts ON id = attempt_id "
        f"WHERE run = '{run}' AND rank = {rank} GROUP BY step",
    )
    assert {count for _, count in rows} <= {WIDTH}
    return {step for step, _ in rows}


def store_bytes(server):
    return wire.query(server, "PRAGMA page_count")[0][0] * 4096


def logged_removals(server):
    return sum(map(int, re.findall(r"removed (\d+) records", server.log())))


def test_thinning_spares_failures_and_says_what_it_removed(serve):
    server = serve()
    train(server, "job", range(1500), fails_at=1400, rank=0)
    train(server, "job", range(1500), rank=1)
    before = server.diagnose()
    assert before["records"] == 3000 * WIDTH  # Nobody has asked yet.
    assert store_bytes(server) > 6 * MIB
    server.kill()

    server = serve("--max_store_bytes", "3MiB")
    wait_until(lambda: logged_removals(server) > 0 and store_bytes(server) <= 3 * MIB)
    server.process.terminate()
    server.process.communicate()
    wire.assert_sound(server)
    kept = [whole_steps(server, "job", rank) for rank in (0, 1)]
    for steps in kept:
        assert steps >= {*range(1400 - AROUND, 1400 + AROUND + 1), *range(1500 - AROUND, 1500)}
        assert steps >= set(range(0, 1500, 10))
        assert not steps & {*range(101, 110)}
    assert kept[0] >= set(range(1400, 1500))

    removed = 3000 - sum(map(len, kept))
    after = server.diagnose()
    assert after["thinned_steps"] == removed
    assert logged_removals(server) == removed * WIDTH
    assert "--max_store_bytes" in server.command("runs").stdout
    assert "removed the step that you mean" in server.command("diagnose", "--step", "101").stdout
    for field in ("verdict", "origin", "reached", "spread", "expected", "warnings"):
        assert after[field] == before[field]
    assert sum(file.stat().st_size for file in server.logdir.iterdir()) < 3.2 * MIB


def test_a_live_run_stays_within_the_size_and_its_failure_is_found(serve):
    server = serve("--max_store_bytes", "1MiB")
    train(server, "job", range(3000), fails_at=2000)
    wait_until(lambda: store_bytes(server) <= MIB)
    assert whole_steps(server, "job") >= set(range(2000 - AROUND, 2000 + AROUND + 1))
    origin = server.diagnose()["origin"]
    assert (origin["step"], origin["tensor"]) == (2000, "layer0")
    wait_until(lambda: "went wrong at step 2000" in server.log())
    assert "cannot" not in server.log()


def test_a_size_that_cannot_be_met_costs_a_warning_and_no_evidence(serve):
    server = serve("--max_store_bytes", "1MiB")
    for rank in range(6):
        train(server, "job", range(200), fails_at=150, rank=rank)
    wait_until(lambda: "stays above --max_store_bytes" in server.log())
    for rank in range(6):
        assert whole_steps(server, "job", rank) >= set(range(150 - AROUND, 200))
    assert server.diagnose()["origin"]["step"] == 150


def test_kill_9_while_thinning_leaves_whole_steps_and_a_true_count(serve):
    generator = random.Random(0)
    for turn in range(5):
        server = serve("--max_store_bytes", "1MiB")
        train(server, "job", range(400 * turn, 400 * (turn + 1)))
        time.sleep(generator.uniform(0, 0.1))
        server.kill()
        wire.assert_sound(server)
        diagnosis = server.diagnose()
        assert (diagnosis["verdict"], diagnosis["warnings"]) == ("healthy", [])
        assert diagnosis["thinned_steps"] + len(whole_steps(server, "job")) == 400 * (turn + 1)
    assert diagnosis["thinned_steps"] > 0


def test_a_run_is_deleted_while_another_is_written(serve):
    server = serve()
    for rank in (0, 1):
        train(server, "old", range(1000), fails_at=900, rank=rank)
    before = store_bytes(server)
    with ThreadPoolExecutor(1) as pool:
        deletion = pool.submit(server.command, "delete", "old")
        steps = 0
        while steps == 0 or not deletion.done():
            train(server, "new", range(steps, steps + 2))
            steps += 2
    assert deletion.result().stdout == f"Deleted run old: {2000 * WIDTH} records of 2 trainers.\n"
    assert whole_steps(server, "new") == set(range(steps))
    assert wire.query(server, "SELECT run FROM attempts UNION SELECT run FROM tensors") == [
        ("new",)
    ]
    assert store_bytes(server) < before / 2
    assert "cannot" not in server.log()
    wire.assert_sound(server)

    for name in ("old", "", "ne"):
        assert server.command("delete", name).returncode == 2
    assert whole_steps(server, "new") == set(range(steps))


def test_a_trainer_whose_run_is_deleted_goes_on(serve):
    server = serve("--run", "job")
    graph = wire.graph(x=["Softmax"], loss=["Log", "x"])
    wire.send_events(server, graph, metadata(0), tensor("x", [1]), tensor("loss", 0))
    assert server.command("delete", "job").returncode == 0
    wire.send_events(server, metadata(1), tensor("x", [1]), tensor("loss", 0))
    wire.send_events(server, metadata(2), tensor("x", [0]), tensor("loss", -inf))
    assert [row["step"] for row in server.pills()] == [1, 1, 2, 2]
    assert server.diagnose()["origin"]["tensor"] == "loss:0"
    wire.assert_sound(server)


def test_names_that_no_step_has_any_more_are_freed(serve):
    server = serve("--max_store_bytes", "1.5MiB")
    for first in range(0, 800, 20):
        names = {
            step: [f"sample/{step}/{i}" for i in range(WIDTH)] for step in range(first, first + 20)
        }
        steps = [
            {"number": step, "tensors": [scalar(name, 1) for name in own]}
            for step, own in names.items()
        ]
        nodes = [{"name": name, "op": "Logged"} for own in names.values() for name in own]
        wire.send_batches(
            server, {"trainer": {"run": "job", "id": "job"}, "nodes": nodes, "steps": steps}
        )
    wait_until(lambda: store_bytes(server) <= 1.5 * MIB)
    server.kill()
    assert all(row["tensor"].startswith(f"sample/{row['step']}/") for row in server.pills())
    wire.assert_sound(server)


def test_a_delete_that_is_cut_short_says_so_and_can_be_finished(serve):
    server = serve()
    train(server, "old", range(100), fails_at=5)
    server.kill()
    with closing(sqlite3.connect(server.logdir / "healthpill.db")) as database:
        database.execute(
            "CREATE TRIGGER fault BEFORE DELETE ON attempts BEGIN SELECT RAISE(FAIL, 'cut'); END"
        )
        assert server.command("delete", "old").returncode == 2
        database.execute("DROP TRIGGER fault")
    for command in ("runs", "diagnose"):
        said = server.command(command).stdout
        assert "partly deleted" in said
        assert "max_store_bytes" not in said
    assert server.command("delete", "old").returncode == 0


def test_a_commit_waits_while_another_writer_may_checkpoint(serve):
    server = serve()
    folder = os.open(server.logdir, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(train, server, "job", range(1))
        wait_until(lambda: "another writer has locked it" in server.log())
        assert whole_steps(server, "job") == set()
        os.close(folder)
    sending.result()
    assert whole_steps(server, "job") == {0}


def test_a_flipped_bit_in_the_steps_never_hides_a_failure(serve):
    server = serve()
    train(server, "job", range(600), fails_at=500)
    server.process.terminate()
    server.process.communicate()
    file = server.logdir / "healthpill.db"
    sound = file.read_bytes()
    ((root,),) = wire.query(server, "SELECT rootpage FROM sqlite_schema WHERE name = 'steps'")
    errors = []
    for bit in range(8 * 16):  # The page's header, which counts its cells and points to them.
        damaged = bytearray(sound)
        damaged[(root - 1) * 4096 + bit // 8] ^= 1 << bit % 8
        file.write_bytes(damaged)
        result = server.command("diagnose")
        assert result.returncode in (1, 2), (bit, result.stdout)
        errors.append(result.stderr)
    assert any("do not agree with its records" in error for error in errors)
