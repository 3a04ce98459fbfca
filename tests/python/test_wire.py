"""The extension's encoding, as protobuf itself reads it."""

import math

import numpy as np

from healthpill import _native, _wire
from healthpill._arrays import pill, read
from healthpill._records import Outcome, Part, Role
from healthpill.v1 import collector_pb2 as proto


def test_every_field_arrives_beside_the_rest_of_the_batch():
    shard = read(np.array([[-8.0, 0, 0, 16, 16, 16, math.nan] + [math.inf] * 200], np.float32))
    shard.shard, shard.device = (1, 3, (3, 207)), "cuda:5"
    records = [
        _native.Record("größe \udc80", Role.LOCAL_GRADIENT, shard, pill(8.0)),
        _native.Record("text", Role.OTHER, read("a"), None),
        _native.Record("odd", Role.WEIGHT, "it is odd", None),
    ]
    _native.Triage().judge(-(2**63), records)
    parts = [Part(-(2**63), 2**40, records, Outcome.SKIPPED), Part(7, 0, [], Outcome.PENDING)]
    batch = proto.Batch.FromString(_wire.encode(proto.Batch(drops={"steps": 2}), parts))

    first, text, _ = batch.steps[0].tensors
    assert math.isclose(first.pill.variance, np.var([-1, 0, 0, 2, 2, 2]), rel_tol=1e-6)
    assert math.isclose(first.pill.mean, 5 / 6, rel_tol=1e-6)
    assert 0 < first.wall_time_us <= text.wall_time_us
    first.pill.mean = first.pill.variance = first.wall_time_us = text.wall_time_us = 0
    counts = {"nan": 1, "negative": 1, "zero": 2, "positive": 3, "pos_inf": 200}
    tensors = [
        {
            "name": "größe \\udc80",
            "role": "ROLE_LOCAL_GRADIENT",
            "dtype": "float32",
            "shape": [1, 207],
            "device": "cuda:5",
            "pill": counts | {"min": -1, "max": 2},
            "shard": {"index": 1, "count": 3, "whole_shape": [3, 207]},
        },
        {"name": "text", "dtype": "string", "device": "cpu"},
        {"name": "odd", "failure": "it is odd"},
    ]
    steps = [
        {
            "number": -(2**63),
            "first_order": 2**40,
            "outcome": "OUTCOME_SKIPPED",
            "tensors": tensors,
        },
        {"number": 7, "outcome": "OUTCOME_PENDING"},
    ]
    assert batch == proto.Batch(drops={"steps": 2}, steps=steps)
