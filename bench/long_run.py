"""The files of a long data-parallel job, with the default settings, and a NaN at its end.

Two ranks go through the recorder, step by step. The others are copies of the healthy one.
"""

import itertools
import json
import math
import struct
import subprocess
import tempfile
import timeit
import zlib
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

import servers
import table
from healthpill import _settings
from healthpill._native import Outcome, Role, Row
from healthpill._recorder import open_native
from healthpill._tensors import read
from healthpill.v1.collector_pb2 import Batch

RANKS, CULPRIT = 64, 41
_BLOCKS = 32
_MODULES = ("input_layernorm", *(f"self_attn.{x}_proj" for x in "qkvo"), "post_attention_layernorm")
_MODULES += ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_WITHOUT_WEIGHTS = ("mlp.act_fn", "mlp")
_BAD_BLOCK = 17
BAD_TENSOR = f"model.layers.{_BAD_BLOCK}.{_MODULES[0]}"
_VARIANTS = 61  # Of a step, which come round again. No frame has two alike.
_HEADER = struct.Struct("<4sIII")


def _names(is_light: bool) -> list[tuple[str, Role]]:
    """1,634 in a full step, as a Llama of 32 layers has, and 930 in a light one."""
    inner = () if is_light else _MODULES + _WITHOUT_WEIGHTS
    blocks = [f"model.layers.{number}" for number in range(_BLOCKS)]
    outputs = [name for each in blocks for name in (*(f"{each}.{x}" for x in inner), each)]
    weights = [f"{block}.{module}.weight" for block in blocks for module in _MODULES]
    return [
        *((name, Role.ACTIVATION) for name in ("input", *outputs, "loss")),
        *((name, Role.GRADIENT) for name in reversed(outputs)),
        *itertools.product(reversed(weights), [Role.LOCAL_GRADIENT]),
        *itertools.product(weights, [Role.GRADIENT]),
        *itertools.product(weights, [Role.WEIGHT]),
    ]


def _step(seed: int, is_light: bool, first_bad: tuple[str, Role] | None = None) -> list[Row]:
    names = _names(is_light)
    values = np.random.default_rng(seed).normal(size=(len(names), 16, 64)).astype("f")
    if first_bad:
        values[names.index(first_bad) :] = math.nan
    rows = []
    for (name, role), tensor in zip(names, values, strict=True):
        is_output = role == Role.ACTIVATION or not name.endswith(".weight")
        shaped = tensor.reshape(2, 8, 64) if is_output else tensor
        rows.append(Row(name, role, read(2 + tensor[0, 0] / 50 if name == "loss" else shaped)))
    return rows


def _write_rank(logdir: Path, steps: int, rank: int) -> Path:
    settings = _settings.resolve(run="long", rank=rank, logdir=logdir)
    recorder, path = open_native(settings, has_blocks=True)
    variants = {light: [_step(seed, light) for seed in range(_VARIANTS)] for light in (False, True)}
    averaged = f"model.layers.0.{_MODULES[0]}.weight", Role.GRADIENT
    last = _step(0, False, (BAD_TENSOR, Role.ACTIVATION) if rank == CULPRIT else averaged)
    for number in range(steps):
        recorder.begin_step(number)
        is_last = number == steps - 1
        recorder.add(last if is_last else variants[recorder.is_light][number % _VARIANTS])
        recorder.end_step(Outcome.APPLIED)
        recorder.flush(60)  # A real step takes long enough to get a frame of its own.
    recorder.finish(60)
    recorder.close()
    assert path is not None
    return path


def _copy_as_ranks(path: Path, ranks: list[int]) -> None:
    """The few frames that name the trainer are made again, and padded to the size that they had."""
    file, offset, introductions = bytearray(path.read_bytes()), 0, []
    while offset < len(file):
        size = _HEADER.unpack_from(file, offset)[1]
        batch = Batch.FromString(zlib.decompress(file[offset + 20 : offset + 20 + size]))
        if batch.HasField("trainer"):
            introductions.append((offset, size, batch))
        offset += 20 + size
    for rank in ranks:
        for offset, size, batch in introductions:
            batch.trainer.rank, batch.trainer.id = rank, f"copy{rank}"
            message = batch.SerializeToString()
            payload = zlib.compress(message).ljust(size, b"\0")
            header = _HEADER.pack(
                file[offset : offset + 4], size, len(message), zlib.crc32(payload)
            )
            frame = header + struct.pack("<I", zlib.crc32(header)) + payload
            assert len(frame) == 20 + size
            file[offset : offset + len(frame)] = frame
        path.with_name(f"rank{rank}-copy{rank}.pills").write_bytes(file)


def write(logdir: Path, steps: int) -> int:
    """Returns the size of the culprit's file."""
    with ProcessPoolExecutor(2) as pool:
        healthy, culprit = pool.map(_write_rank, [logdir] * 2, [steps] * 2, [0, CULPRIT])
    _copy_as_ranks(healthy, [rank for rank in range(1, RANKS) if rank != CULPRIT])
    return culprit.stat().st_size


def _diagnosis_seconds(logdir: Path, steps: int) -> float:
    start = timeit.default_timer()
    command = [str(servers.HEALTHPILL), "diagnose", "--format=json", f"--logdir={logdir}"]
    origin = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["origin"]
    if (origin["rank"], origin["step"], origin["tensor"]) != (CULPRIT, steps - 1, BAD_TENSOR):
        raise RuntimeError(f"the planted NaN was not found, but {origin}")
    return timeit.default_timer() - start


def _first_screen_seconds(browser: Browser, logdir: Path) -> float:
    """From the start of `view` until the verdict, the curves and the map have come."""
    with browser.new_page(viewport={"width": 1400, "height": 900}) as page:
        start = timeit.default_timer()
        with servers.view(logdir) as url:
            with (
                page.expect_response("**/page/curves*", timeout=120_000) as curves,
                page.expect_response("**/page/map*", timeout=120_000) as cells,
            ):
                page.goto(url)
            if not (curves.value.json()["curves"] and cells.value.json()["rows"]):
                raise RuntimeError("the page is empty")
            page.get_by_text(f"on rank {CULPRIT}").first.wait_for()
            return timeit.default_timer() - start


def long_run() -> Iterator[table.Row]:
    lengths = (100_000, 10_000)
    with tempfile.TemporaryDirectory(dir=servers.BUILD) as folder, sync_playwright() as playwright:
        logdirs = [Path(folder, str(steps)) for steps in lengths]
        sizes = [each / 2**20 for each in map(write, logdirs, lengths)]
        runs = zip(logdirs, lengths, strict=True)
        diagnoses = table.in_turns(3, *(partial(_diagnosis_seconds, *run) for run in runs))
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium")
        screens = table.in_turns(3, *(partial(_first_screen_seconds, browser, x) for x in logdirs))
    for work, unit, (long, short), target in (
        ("100,000 steps: one rank's file", "MiB", sizes, table.at_most(40)),
        ("the same: diagnosis of 64 ranks", "s", diagnoses, table.at_most(10)),
        ("the same", "s", diagnoses, table.ratio_of_at_most(2.5)),
        ("the same: first screen of `view`", "s", screens, table.at_most(10)),
    ):
        yield table.Row(work, unit, long, "10,000 steps", short, target)
