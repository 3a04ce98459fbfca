"""Stored runs, for scripts and notebooks."""

import contextlib
import html
import json
import os
import struct
import subprocess
import tempfile
import warnings
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from healthpill._program import program

if TYPE_CHECKING:
    import pandas as pd

Folder = str | os.PathLike[str]

# As the program's columns.cc writes a row.
_COUNTS = ("count", "nan", "neg_inf", "negative", "zero", "positive", "pos_inf")
_INTEGERS = ("rank", "attempt", "step", "order", "iteration", "global_step", "skipped", "shard")
_FLOATS = ("wall_time", "min", "max", "mean", "variance", "norm", "rms")
_FIELDS = ("label", *_INTEGERS, *_COUNTS, *_FLOATS)
_BLOCK_SIZES = struct.Struct("QQ")
_NULL = np.iinfo("i8").min
_COLUMNS = (
    *("run", "rank", "attempt", "step", "order", "wall_time"),
    *("device", "tensor", "role", "dtype", "shape", *_COUNTS, "min", "max", "mean", "variance"),
    *("iteration", "global_step", "skipped", "shard", "norm", "rms"),
)


def read(
    logdir: Folder,
    run: str | None = None,
    *,
    rank: int | None = None,
    attempt: int | None = None,
    step: int | None = None,
    tensor: str | None = None,
    role: str | None = None,
    bad: bool = False,
    merge_shards: bool = False,
) -> "pd.DataFrame":
    """The rows of `healthpill pills`, with `norm` and `rms`. `tensor` is a regular expression, and
    `logdir` may be a ClickHouse URL. With no `run`, it gives all."""
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("healthpill.read needs pandas: pip install pandas") from error

    filters = _flags(run=run, rank=rank, attempt=attempt, step=step, tensor=tensor, role=role)
    filters += ["--bad"] * bad + ["--merge_shards"] * merge_shards
    command = [program(), "pills", "--columns", _store_flag(logdir), *filters]
    with tempfile.TemporaryFile() as notes:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=notes) as process:
            assert process.stdout is not None
            labels, numbers = _read_blocks(process.stdout)
        notes.seek(0)
        _pass_on(notes.read(), has_failed=process.returncode != 0)

    def column(name: str) -> Any:
        if name not in numbers:
            values = (each[name] for each in labels)
            distinct = [tuple(each) if isinstance(each, list) else each for each in values]
            return pd.Series(
                np.fromiter(distinct, object)[numbers["label"]], dtype=object, copy=False
            )
        if name in _FLOATS:
            return numbers[name].view("f8")
        is_null = numbers[name] == _NULL
        if name == "skipped":
            return pd.arrays.BooleanArray(numbers[name] == 1, is_null)
        may_be_null = name in ("global_step", "shard") or is_null.any()
        return pd.arrays.IntegerArray(numbers[name], is_null) if may_be_null else numbers[name]

    return pd.DataFrame({name: column(name) for name in _COLUMNS}, copy=False)


def _read_blocks(stream: IO[bytes]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Each block's rows become columns while they are in the cache, and the program reads on."""
    labels, columns = [], {name: bytearray() for name in _FIELDS}
    with contextlib.suppress(struct.error, ValueError):  # At the end, or if the program has died.
        while True:
            of_labels, of_rows = _BLOCK_SIZES.unpack(stream.read(_BLOCK_SIZES.size))
            labels += json.loads(stream.read(of_labels))
            rows = np.frombuffer(stream.read(of_rows), "i8").reshape(-1, len(_FIELDS))
            for column, values in zip(columns.values(), rows.T.copy(), strict=True):
                column.extend(values.data)
    return labels, {name: np.frombuffer(column, "i8") for name, column in columns.items()}


class Diagnosis(dict[str, Any]):
    """What `healthpill diagnose --format json` gives. It is shown as the report."""

    def __str__(self) -> str:
        sections = self._sections()
        margin = 2 + max((len(label) for label, _ in sections), default=0)
        rows = [
            f"{'' if number else label:{margin}}{line}"
            for label, lines in sections
            for number, line in enumerate(lines)
        ]
        return "\n".join([printable(self["report"]["headline"]), *[""][: len(rows)], *rows])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        cell = 'style="text-align: left; vertical-align: top"'
        rows = (
            f"<tr><th {cell}>{html.escape(label)}</th><td {cell}>"
            f'<pre style="margin: 0; white-space: pre-wrap">{html.escape(text)}</pre></td></tr>'
            for label, text in ((label, "\n".join(lines)) for label, lines in self._sections())
        )
        headline = html.escape(printable(self["report"]["headline"]))
        # The classes keep MathJax away from a dollar sign.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{headline}</strong></p><table>{''.join(rows)}</table></div>"
        )

    def _sections(self) -> list[tuple[str, list[str]]]:
        def text(line: list[dict[str, Any]]) -> str:
            return printable("".join(phrase["text"] for phrase in line))

        return [(each["label"], [*map(text, each["lines"])]) for each in self["report"]["sections"]]


def diagnose(
    logdir: Folder, run: str | None = None, *, attempt: int | None = None, step: int | None = None
) -> Diagnosis:
    """With no `run`, of the one that was written to last."""
    flags = _flags(run=run, attempt=attempt, step=step, format="json")
    result = subprocess.run(
        [program(), "diagnose", _store_flag(logdir), *flags], capture_output=True
    )
    _pass_on(result.stderr, has_failed=not result.stdout)
    return Diagnosis(json.loads(result.stdout))


def printable(text: str) -> str:
    """So that a name cannot steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _store_flag(logdir: Folder) -> str:
    place = os.fspath(logdir)
    return f"--store={place}" if "://" in place else f"--logdir={place or '.'}"


def _flags(**values: object) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value not in (None, "")]


def _pass_on(stderr: bytes, has_failed: bool) -> None:
    lines = stderr.decode(errors="replace").splitlines()
    text = " ".join(each.removeprefix("healthpill: ") for each in lines if "--help" not in each)
    if has_failed:
        raise ValueError(text or "the healthpill program was killed")
    if text:
        warnings.warn(text, stacklevel=3)
