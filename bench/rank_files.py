"""Writes the files of a data-parallel job, one rank of which goes wrong in its last step."""

import math
import struct
import timeit
from pathlib import Path

import numpy as np

from healthpill import _settings
from healthpill._native import Outcome, Role, Row
from healthpill._recorder import open_native
from healthpill._tensors import read

RANKS, STEPS, LAYERS = 64, 100, 250
ROLES = (Role.ACTIVATION, Role.LOCAL_GRADIENT, Role.GRADIENT, Role.WEIGHT)
PILLS = RANKS * STEPS * LAYERS * len(ROLES)
PLANTED: dict[str, object] = {
    "rank": 41,
    "step": STEPS - 1,
    "tensor": "model.layers.123.mlp.up_proj",
}


def _step(number: int, is_bad: bool) -> list[Row]:
    values = np.random.default_rng(number).normal(size=(len(ROLES), LAYERS, 16, 64)).astype("f")
    if is_bad:
        values[0, 123:] = values[1:] = math.nan
    return [
        Row(
            f"model.layers.{layer}.mlp.up_proj" + ("" if role == Role.ACTIVATION else ".weight"),
            role,
            read(tensor),
        )
        for role, tensors in zip(ROLES, values, strict=True)
        for layer, tensor in enumerate(tensors)
    ]


def _uncompressed_size(file: bytes) -> int:
    """From the frames' headers, as docs/files.md has them."""
    header = struct.Struct("<4xII8x")
    offset = size = 0
    while offset < len(file):
        payload, message = header.unpack_from(file, offset)
        offset += header.size + payload
        size += message
    return size


def reading_seconds(logdir: Path) -> float:
    return timeit.timeit(lambda: [len(file.read_bytes()) for file in logdir.glob("*/*")], number=1)


def write(logdir: Path) -> int:
    """Returns the size that the files would have without compression."""
    steps = [_step(number, is_bad=False) for number in range(STEPS - 1)]
    for rank in range(RANKS):
        settings = _settings.resolve(run="wide", rank=rank, logdir=logdir, detail="full")
        recorder, _ = open_native(settings)
        for number, rows in enumerate([*steps, _step(STEPS - 1, is_bad=rank == PLANTED["rank"])]):
            recorder.begin_step(number)
            recorder.add(rows)
            recorder.end_step(Outcome.APPLIED)
        recorder.finish(60)
        recorder.close()
    return sum(_uncompressed_size(file.read_bytes()) for file in logdir.glob("wide/*.pills"))
