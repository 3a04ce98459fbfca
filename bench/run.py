"""Runs the benchmarks, and prints each figure beside its baseline from the same run.

Rivals take turns, and each figure is the median of its turns, so that drift hits both alike.
"""

import argparse
import json
import os
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gpu_rows
import replay_score
import servers
from cluster import cluster, diagnosis_seconds
from detection.rows import detection
from servers import BUILD, Server, output_of
from table import Row, Target, at_most, in_turns, markdown, ratio_of_at_least, ratio_of_at_most

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
import diagnosis_score
import pytorch
import rank_files
import training
from long_run import long_run

GIGA = 1e9
SAMPLE_BYTES = 256 << 20
STORED_STEPS = 20_000


def milliseconds(step: training.Step, repeats: int) -> Callable[[], float]:
    return lambda: timeit.timeit(step, number=repeats) / repeats * 1e3


def kernels() -> Iterator[Row]:
    flags = ["--benchmark_format=json", "--benchmark_min_time=0.2", "--benchmark_repetitions=5"]
    flags.append("--benchmark_enable_random_interleaving")
    report = json.loads(output_of(BUILD / "bench/kernel_bench", *flags))
    medians = {
        result["run_name"].removesuffix("/real_time"): result
        for result in report["benchmarks"]
        if result.get("aggregate_name") == "median"
    }

    def row(work: str, name: str, baseline: str, against: str, target: float | None) -> Row:
        by_element = against == "cpu/float32" and name.count("/") == 1
        rate, unit = ("items", "G values/s") if by_element else ("bytes", "GB/s")
        ours, theirs = (medians[key][f"{rate}_per_second"] / GIGA for key in (name, against))
        return Row(
            work, unit, ours, baseline, theirs, ratio_of_at_least(target) if target else None
        )

    one = row("float32, 256 MiB, one thread", "cpu/float32", "plain read", "plain_read", 0.6)
    yield one
    yield row("the same", "cpu/float32", "scalar loop", "scalar_loop", 15)
    (op_ms,) = in_turns(3, milliseconds(training.numeric_summary(SAMPLE_BYTES), 1))
    op_rate = SAMPLE_BYTES / op_ms / 1e6
    yield Row("the same", "GB/s", one.value, "TensorFlow's op", op_rate, ratio_of_at_least(20))
    for dtype in ("float16", "bfloat16", "float8_e4m3fn"):
        yield row(dtype, f"cpu/{dtype}", "float32", "cpu/float32", 1)
    yield row("float32, half -Inf", "cpu/float32/masked", "finite", "cpu/float32", 0.5)
    yield row("float32, all NaN", "cpu/float32/all_nan", "finite", "cpu/float32", 0.5)
    yield row("float32, two threads", "cpu/float32/2_threads", "one thread", "cpu/float32", 1.7)
    yield row(
        "the same", "cpu/float32/2_threads", "read, two threads", "plain_read/2_threads", None
    )

    if "pinned_copy" in medians:
        yield from gpu_rows.rows({name: each["bytes_per_second"] for name, each in medians.items()})


def gigabytes_a_second(server: Server, size: str, streams: int = 1) -> float:
    load = server.load(size, 1.5, streams)
    return load.bytes / load.seconds / GIGA


def thousands_a_second(server: Server, size: str) -> float:
    load = server.load(size, 1.5)
    return load.tensors / load.seconds / 1e3


def wire() -> Iterator[Row]:
    cases = [
        ("64MiB", gigabytes_a_second, "GB/s", 0.8, 8),
        ("1KiB", thousands_a_second, "k/s", 0.6, 16),
    ]
    with servers.healthpill() as ours, servers.discarding() as wire, servers.python() as python:
        for size, rate, unit, of_wire, of_python in cases:
            rates = in_turns(5, *(partial(rate, server, size) for server in (ours, wire, python)))
            work = f"{size} tensors, one stream, stored"
            yield Row(work, unit, rates[0], "discarding", rates[1], ratio_of_at_least(of_wire))
            yield Row("the same", unit, rates[0], "Python", rates[2], ratio_of_at_least(of_python))

    with servers.healthpill() as one, servers.healthpill() as many:
        rivals = ((many, 64), (one, 1))
        rates = in_turns(5, *(partial(gigabytes_a_second, s, "16MiB", n) for s, n in rivals))
        work = "16MiB tensors, 64 streams"
        yield Row(work, "GB/s", rates[0], "one stream", rates[1], ratio_of_at_least(0.9))
        yield Row("the same, peak memory", "MiB", many.peak_mib(), "one stream", one.peak_mib())


def memory() -> Iterator[Row]:
    with servers.python() as python:
        python.load("1GiB", 0)
        theirs = python.peak_mib()
    for size in ("1GiB", "10GiB"):
        with servers.healthpill() as ours:
            ours.load(size, 0)
            work = f"Peak memory for a {size} tensor"
            yield Row(work, "MiB", ours.peak_mib(), "Python, 1GiB", theirs, at_most(256))


def tensorflow() -> Iterator[Row]:
    with servers.healthpill() as ours, servers.discarding() as wire:
        steps = (training.empty_step(server.address) for server in (ours, wire))
        times = in_turns(9, *(milliseconds(step, 100) for step in steps))
        within = Target("excess", "<=", 1)
        yield Row("Empty Session.run", "ms", times[0], "only replying", times[1], within)

    with (
        servers.healthpill() as ours,
        servers.healthpill("--every", "100") as sampling,
        servers.python() as python,
    ):
        plain, watched, sampled, theirs = in_turns(
            5,
            milliseconds(training.mlp_step(), 100),
            milliseconds(training.mlp_step(ours.address, gated=True), 30),
            milliseconds(training.mlp_step(sampling.address, gated=True), 100),
            milliseconds(training.mlp_step(python.address), 10),
        )
    yield Row("MLP step, every tensor watched", "ms", watched, "unwatched", plain)
    yield Row("the same", "ms", watched, "Python", theirs)
    yield Row("MLP step, --every 100", "ms", sampled, "unwatched", plain)


def cost_of(work: str, training: pytorch.Training, most: float | None, **options: object) -> Row:
    plain, ours = pytorch.watched_ms(training, **options)
    return Row(work, "ms", ours, "unwatched", plain, ratio_of_at_most(most) if most else None)


def torch() -> Iterator[Row]:
    yield cost_of("PyTorch transformer", pytorch.transformer, 1.03)
    yield cost_of('the same, detail="full"', pytorch.transformer, 1.08, detail="full")
    for name, rival in pytorch.RIVALS.items():
        plain, theirs = pytorch.rival_ms(pytorch.transformer, rival, steps=16)
        yield Row(f"the same, by {name}", "ms", theirs, "unwatched", plain)


def host() -> Iterator[Row]:
    """What watching costs the trainer's CPU, which no GPU can hide."""
    with pytorch.one_thread():
        yield cost_of("Tiny Llama", pytorch.tiny_llama, 1.5)
        yield cost_of('the same, detail="full"', pytorch.tiny_llama, 1.8, detail="full")
        plain, idle = pytorch.rival_ms(pytorch.tiny_llama, pytorch.idle_hooks, steps=192)
        yield Row("the same, with hooks that do nothing", "ms", idle, "unwatched", plain)
        yield cost_of("the same, ops=False", pytorch.tiny_llama, None, ops=False)
        yield cost_of("the same, every=100", pytorch.tiny_llama, None, every=100)
        yield cost_of("the same, five evaluations", pytorch.tiny_evaluation, None)


def reads() -> Iterator[Row]:
    """What a GPU would be asked to do. It needs the emulator, and so nvcc."""
    if list(BUILD.glob("tests/python/emulated_native*")):
        with servers.healthpill() as server:
            script = BUILD.parent / "tests/python/count_calls.py"
            counts = json.loads(output_of(sys.executable, script, server.address))
        calls, queued = counts["calls"], counts["stream_operations"]
        work = "CUDA calls for an activation, emulated"
        yield Row(work, "calls", calls, "on the stream", queued)
        light, full = json.loads(output_of(sys.executable, script.with_name("count_reads.py")))
        work, gigabytes = "GPT-2 124M, counted: read in a step", light["bytes"] / GIGA
        yield Row(work, "GB", gigabytes, "a full step", full["bytes"] / GIGA, at_most(3))
        yield Row(
            "the same: launches",
            "",
            light["launches"],
            "a full step",
            full["launches"],
            at_most(100),
        )


def causes() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as logdir:
        scores = list(diagnosis_score.scores(Path(logdir)))
    lines, reasons, theirs = (
        100 * sum(bool(getattr(score, field)) for score in scores) / len(scores)
        for field in ("has_line", "why", "anomaly_has_line")
    )
    work = f"{len(scores)} failing programs: the right line"
    yield Row(work, "%", lines, "detect_anomaly", theirs, Target("value", ">=", 95))
    yield Row(
        "the same: a reason", "%", reasons, "the right line", lines, Target("value", ">=", 85)
    )


def replay() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as logdir:
        scores = list(replay_score.scores(Path(logdir)))
    lines, right = (
        100 * sum(getattr(score, field) for score in scores) / len(scores)
        for field in ("has_line", "has_cause")
    )
    work, target = f"{len(scores)} failing kernels: the right line", Target("value", ">=", 90)
    yield Row(work, "%", lines, "all", 100, target)
    yield Row("the same: the right cause", "%", right, "all", 100, target)


def store() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=BUILD) as logdir:
        sizes = json.loads(output_of(BUILD / "bench/store_bench", logdir, str(STORED_STEPS)))

    def row(work: str, unit: str, figure: str, scale: float, target: Target) -> Row:
        large, small = (sizes[size][figure] * scale for size in ("large", "small"))
        return Row(f"20 M pills: {work}", unit, large, "at 1 M", small, target)

    yield row("writing", "k/s", "pills_per_second", 1e-3, Target("value", ">=", 200))
    yield row("size", "B/pill", "bytes_per_pill", 1, at_most(100))
    yield row("one step", "ms", "step_seconds", 1e3, at_most(50))
    yield row("one tensor's history", "ms", "history_seconds", 1e3, at_most(300))
    yield row("the same, now cached", "ms", "cached_history_seconds", 1e3, at_most(300))
    yield row("diagnosis", "ms", "diagnosis_seconds", 1e3, at_most(1000))

    # In a process of its own, since a spawned one would import this one's frameworks.
    with servers.healthpill() as server:
        seconds = float(
            output_of(sys.executable, servers.BENCH / "python_clients.py", server.address)
        )
        rate = server.stored_records() / seconds / 1e3
    alone = sizes["small"]["pills_per_second"] / 1e3
    yield Row("From two Python clients into the store", "k/s", rate, "the store alone", alone)


def files() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        logdir, pills = Path(folder, "job"), rank_files.PILLS
        raw = rank_files.write(logdir) / pills
        size = sum(file.stat().st_size for file in logdir.glob("*/*")) / pills
        diagnose = partial(diagnosis_seconds, [f"--logdir={logdir}"], rank_files.PLANTED, pills)
        seconds, reading = in_turns(3, diagnose, partial(rank_files.reading_seconds, logdir))
        with servers.healthpill() as server:
            sent, written = in_turns(
                5,
                partial(pytorch.tiny_llama_cpu_ms, address=server.address),
                partial(pytorch.tiny_llama_cpu_ms, logdir=folder),
            )
    yield Row("64 ranks' whole steps: size", "B/pill", size, "uncompressed", raw, at_most(100))
    yield Row("the same: diagnosis", "s", seconds, "reading the files", reading, at_most(1))
    yield Row("Tiny Llama into a file: CPU time", "ms", written, "gRPC", sent, ratio_of_at_most(1))


GROUPS = {
    group.__name__: group
    for group in (
        kernels,
        wire,
        memory,
        tensorflow,
        torch,
        host,
        reads,
        causes,
        replay,
        detection,
        store,
        files,
        long_run,
        cluster,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--json", default=BUILD / "bench.json", help="where to write the rows")
    arguments = parser.parse_args()
    rows: list[Row] = []
    for name in arguments.only:
        print(f"measuring {name}", file=sys.stderr)
        rows += GROUPS[name]()
    print(markdown(rows))
    with open(arguments.json, "w") as file:
        json.dump([row.to_json() for row in rows], file, indent=2)
    print(f"The same as JSON: {arguments.json}", file=sys.stderr)


if __name__ == "__main__":
    main()
