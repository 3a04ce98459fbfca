"""Records as the messages of healthpill.v1."""

import linecache
import uuid
from collections.abc import Iterable
from typing import Any

from healthpill import _native
from healthpill._records import Node, Part, Record
from healthpill._settings import Settings
from healthpill.v1.collector_pb2 import Acknowledgement, Batch, Trainer

__all__ = ["Acknowledgement", "Batch"]

METHOD = "/healthpill.v1.Collector/Log"
_LARGEST_SOURCE = 1 << 20


def _utf8(text: str) -> bytes:
    """A path, or a name made from one, may hold bytes that are no text."""
    return text.encode(errors="backslashreplace")


def introduce(settings: Settings) -> Any:
    return Trainer(
        run=_utf8(settings.run),
        fallback_run=_utf8(settings.fallback_run),
        rank=settings.rank,
        id=uuid.uuid4().hex,
        every=settings.every,
        send_every=settings.send_every,
        include=_utf8(settings.include.pattern if settings.include else ""),
    )


def add_nodes(batch: Any, nodes: Iterable[Node], files_sent: set[str]) -> None:
    for node in nodes:
        batch.nodes.add(
            name=_utf8(node.name),
            op=node.op,
            inputs=map(_utf8, node.inputs),
            through=node.through,
            file=_utf8(node.file),
            line=node.line,
        )
        if node.file and node.file not in files_sent:
            files_sent.add(node.file)
            text = "".join(linecache.getlines(node.file))[:_LARGEST_SOURCE]
            batch.source_files.add(path=_utf8(node.file), text=_utf8(text))


def add_parts(batch: Any, parts: Iterable[Part]) -> None:
    for part in parts:
        step = batch.steps.add(number=part.step, first_order=part.first_order, outcome=part.outcome)
        for record in part.records:
            _fill(step.tensors.add(), record)


def _fill(tensor: Any, record: Record) -> None:
    name, role, reading, time_ns, scale = record
    tensor.name = _utf8(name)
    if isinstance(reading, str):
        tensor.failure = _utf8(reading)
        return
    tensor.role = role
    tensor.wall_time_us = time_ns // 1000
    tensor.dtype = reading.dtype
    tensor.device = reading.device
    tensor.shape.extend(reading.shape)
    if reading.shard is not None:
        tensor.shard.index, tensor.shard.count, whole_shape = reading.shard
        tensor.shard.whole_shape.extend(whole_shape)
    if reading.pill is None:
        return
    pill = tensor.pill
    (
        _,
        pill.nan,
        pill.neg_inf,
        pill.negative,
        pill.zero,
        pill.positive,
        pill.pos_inf,
        pill.min,
        pill.max,
        pill.mean,
        pill.variance,
    ) = _native.fields(reading.pill)
    if scale is not None and (factor := scale.max) > 0:
        pill.min /= factor
        pill.max /= factor
        pill.mean /= factor
        pill.variance = pill.variance / factor / factor
