"""A simulated job of 1,024 ranks, in ClickHouse and in SQLite."""

import json
import re
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from clickhouse import ClickHouse

import healthpill
from servers import BUILD, HEALTHPILL, output_of
from table import Row, Target, at_most, in_turns

RANKS, STEPS, PILLS_IN_A_STEP = 1024, 20, 1000


def diagnosis_seconds(store: list[str], planted: dict[str, object], pills: int) -> float:
    start = timeit.default_timer()
    command = [str(HEALTHPILL), "diagnose", "--format", "json", *store]
    diagnosis = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    if not diagnosis["origin"].items() >= planted.items() or diagnosis["records"] != pills:
        raise RuntimeError(f"{planted} was planted among {pills} pills, and not found")
    return timeit.default_timer() - start


def _history_seconds(store: list[str]) -> float:
    start = timeit.default_timer()
    rows = output_of(HEALTHPILL, "pills", "--run=wide", "--tensor=^loss$", "--format=jsonl", *store)
    if len(rows.splitlines()) != RANKS * STEPS:
        raise RuntimeError("the loss's history is not whole")
    return timeit.default_timer() - start


def _thousands_read_a_second(place: str) -> float:
    start = timeit.default_timer()
    if (rows := len(healthpill.read(place, "wide", step=3))) != RANKS * PILLS_IN_A_STEP:
        raise RuntimeError(f"a step has {rows} rows")
    return rows / 1e3 / (timeit.default_timer() - start)


def _comparison(store: list[str]) -> tuple[float, float]:
    """Its seconds, and its peak memory in MiB."""
    start = timeit.default_timer()
    peak_kib = 0
    with subprocess.Popen([HEALTHPILL, "compare", "wide", "ragged", *store], stdout=2) as process:
        # The kernel's own count for a child begins at its parent's size.
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_kib = max([peak_kib, *map(int, re.findall(r"VmHWM:\s+(\d+)", status))])
            time.sleep(0.1)
    if process.returncode != 0:
        raise RuntimeError("the runs are the same, and were not found to be")
    return timeit.default_timer() - start, peak_kib / 1024


def cluster() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=BUILD) as folder, ClickHouse(Path(folder)) as database:
        logdir = Path(folder, "sqlite")
        stores = (["--store", database.url], ["--logdir", str(logdir)])

        def write(run: str) -> list[dict[str, Any]]:
            places = ([f"{folder}/outbox", database.url], [str(logdir)])
            return [json.loads(output_of(BUILD / "bench/wide_job", run, *each)) for each in places]

        def timed(work: str, measure: Callable[[list[str]], float], limit: float) -> Row:
            ours, theirs = in_turns(3, *(partial(measure, store) for store in stores))
            return Row(
                f"the same: {work}", "ms", ours * 1e3, "SQLite", theirs * 1e3, at_most(limit)
            )

        def diagnosis(run: str, job: dict[str, Any]) -> Callable[[list[str]], float]:
            return lambda store: diagnosis_seconds(
                [*store, "--run", run], job["origin"], job["pills"]
            )

        jobs = write("wide")
        pills = jobs[0]["pills"]
        if int(database.query("SELECT count() FROM healthpill.healthpill_records")) != pills:
            raise RuntimeError(f"{pills} pills were sent, and not as many were stored")
        rate, their_rate = (pills / job["seconds"] / 1e3 for job in jobs)
        work = "1,024 ranks in ClickHouse: writing"
        yield Row(work, "k/s", rate, "SQLite", their_rate, Target("value", ">=", 300))
        yield timed("diagnosis", diagnosis("wide", jobs[0]), 2000)
        size = int(database.query("SELECT sum(bytes_on_disk) FROM system.parts WHERE active"))
        their_size = sum(file.stat().st_size for file in logdir.iterdir())
        yield Row("the same: size", "B/pill", size / pills, "SQLite", their_size / pills)
        yield timed("one tensor's pills", _history_seconds, 3000)
        places = (database.url, str(logdir))
        rate, their_rate = in_turns(3, *(partial(_thousands_read_a_second, p) for p in places))
        yield Row("the same: `read`", "k/s", rate, "SQLite", their_rate, Target("value", ">=", 500))

        yield timed(
            "diagnosis of ranks that were killed", diagnosis("ragged", write("ragged")[0]), 3000
        )
        (seconds, memory), (their_seconds, their_memory) = map(_comparison, stores)
        yield Row("the same: comparing both runs", "s", seconds, "SQLite", their_seconds)
        yield Row("the same: its memory", "MiB", memory, "SQLite", their_memory)
