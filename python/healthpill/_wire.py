"""Records as the messages of healthpill.v1."""

import contextlib
import linecache
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from healthpill import _native
from healthpill._native import Reading
from healthpill._records import Cause, Node, Part, Probe, Role
from healthpill._settings import Settings
from healthpill.v1.collector_pb2 import Acknowledgement, Batch, Pill, Trainer

__all__ = ["Acknowledgement", "Batch", "Trainer"]

METHOD = "/healthpill.v1.Collector/Log"
_LARGEST_SOURCE = 1 << 20
MOST_NODES_IN_A_BATCH = 4096


def utf8(text: str) -> bytes:
    """A path, or a name made from one, may hold bytes that are no text."""
    return text.encode(errors="backslashreplace")


def introduce(settings: Settings) -> Any:
    return Trainer(
        run=utf8(settings.run),
        fallback_run=utf8(settings.fallback_run),
        rank=settings.rank,
        ranks=settings.ranks,
        id=settings.watch_id + uuid.uuid4().hex[:20],
        closes=True,
        every=settings.every,
        send_every=settings.send_every,
        include=utf8(settings.include.pattern if settings.include else ""),
    )


def add_nodes(batch: Any, nodes: Iterable[Node], files_sent: set[str]) -> None:
    for node in nodes:
        batch.nodes.add(
            name=utf8(node.name),
            op=node.op,
            inputs=map(utf8, node.inputs),
            through=node.through,
            file=utf8(node.file),
            line=node.line,
            is_trained=node.is_trained,
        )
        if node.file and node.file not in files_sent:
            files_sent.add(node.file)
            text = "".join(linecache.getlines(node.file))[:_LARGEST_SOURCE]
            batch.source_files.add(path=utf8(node.file), text=utf8(text))


def _tensor(name: str, role: Role, reading: Reading | None) -> dict[str, Any]:
    tensor: dict[str, Any] = {"name": utf8(name), "role": role}
    if reading is not None and (pill := reading.pill) is not None:
        with contextlib.suppress(RuntimeError):  # Its GPU has failed.
            tensor["pill"] = {each: getattr(pill, each) for each in Pill.DESCRIPTOR.fields_by_name}
            tensor.update(dtype=reading.dtype, shape=reading.shape, device=reading.device)
    return tensor


def _cause(cause: Cause) -> dict[str, Any]:
    role = Role.GRADIENT if cause.is_backward else Role.ACTIVATION
    return {
        "op": utf8(cause.op),
        "is_backward": cause.is_backward,
        "hidden_by": utf8(cause.hidden_by),
        "output": _tensor(cause.op or "output", role, cause.output),
        "operands": [
            {"tensor": _tensor(name, Role.ACTIVATION, reading), "kind": kind}
            for name, reading, kind in cause.operands
        ],
        "frames": [
            {"file": utf8(file), "line": line, "text": utf8(linecache.getline(file, line))}
            for file, line in cause.frames
        ],
        "rows": cause.rows,
    }


def _probe(probe: Probe) -> dict[str, Any]:
    tensors = [_tensor(name, Role.OTHER, reading) for name, reading in probe.tensors]
    return probe._asdict() | {"tensors": tensors}


def encode(batch: Any, parts: Sequence[Part], notes: Iterable[Any] = ()) -> bytes:
    """The batch with these parts as its steps. Encoded messages merge when they are joined."""
    for note in notes:
        batch.MergeFrom(note)
    for part in parts:
        for order, tensor, cause in part.causes:
            batch.causes.add(step=part.step, order=order, tensor=utf8(tensor), **_cause(cause))
        for probe in part.probes:
            batch.probes.add(**_probe(probe))
        if part.divergence:
            batch.divergences.add(**part.divergence)
    steps = (
        _native.encode_step(part.step, part.first_order, part.outcome, part.records)
        for part in parts
    )
    return b"".join([batch.SerializeToString(), *steps])
