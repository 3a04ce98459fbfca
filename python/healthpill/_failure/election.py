"""Lets one rank report what many have seen, with no collective and no lock."""

import collections
import contextlib
import functools
import json
import time
from pathlib import Path
from typing import Any, Protocol

from healthpill import _job
from healthpill._failure.program import Report
from healthpill._settings import Settings

_POLL_SECONDS = 0.25
_FAILURE, _WARNING = "failure", ".warned"

_elections: collections.Counter[tuple[str, str]] = collections.Counter()  # By run and subject.


class _Board(Protocol):
    """Takes one text, from whoever is first."""

    def post(self, text: bytes) -> bool: ...

    def read(self) -> bytes: ...


@functools.cache
def count_earlier(folder: Path, kind: str) -> int:
    """A job that is started again may fail at the same step. Its ranks count the reports before
    they train, and so agree however many of them there were before."""
    return sum(1 for _ in folder.glob(f"{kind}.*.json"))


def prepare(folder: Path) -> None:
    for kind in (_FAILURE, _WARNING):
        count_earlier(folder, kind)


class _File:
    def __init__(self, settings: Settings, kind: str, subject: str) -> None:
        job = f"{_job.checksum(_job.name())}-{count_earlier(settings.folder, kind)}"
        self._path = settings.folder / f"{kind}.{job}-{subject}.json"

    def post(self, text: bytes) -> bool:
        with contextlib.suppress(FileExistsError), self._path.open("xb") as file:
            file.write(text)
            return True
        return False

    def read(self) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return self._path.read_bytes()
        return b""


class _Store:
    """That through which torch.distributed's ranks found each other."""

    def __init__(self, settings: Settings, kind: str, subject: str) -> None:
        self._store = _job.torch_distributed().distributed_c10d._get_default_store()
        self._key = f"healthpill/{settings.run}/{kind}/{subject}"

    def post(self, text: bytes) -> bool:
        return bool(self._store.compare_set(self._key, "", text) == text)

    def read(self) -> bytes:
        return bytes(self._store.get(self._key)) if self._store.check([self._key]) else b""


def is_victim(origin: dict[str, Any]) -> bool:
    """Whether it was finite on this rank, until it was averaged or went through a collective."""
    roles = [each.get("role") for each in origin["inputs"]]
    was_averaged = origin["role"] == "gradient" and roles[:1] == ["local_gradient"]
    return bool(was_averaged or origin["is_from_another_rank"])


def elect(own: Report, settings: Settings) -> Report:
    """The report that the job goes by. If that is `own`, this rank is to log it."""
    if settings.ranks <= 1:
        return own
    origin = own.diagnosis["origin"]
    # Ranks may differ on when a divergence began, and each reports only one.
    failure = "diverged" if own.diagnosis["verdict"] == "diverged" else f"step{origin['step']}"
    # With no way to agree, each rank speaks for itself.
    with contextlib.suppress(Exception):
        board = _open_board(settings, _FAILURE, failure)
        if other := _await_report(board, _head_start_of_others(origin)):
            return other
        if not board.post(json.dumps(own._asdict()).encode()):
            return _await_report(board, 1) or own
    return own


def is_first_to_warn(subject: str, settings: Settings) -> bool:
    if settings.ranks > 1:
        with contextlib.suppress(Exception):
            return _open_board(settings, _WARNING, subject).post(str(settings.rank).encode())
    return True


def _open_board(settings: Settings, kind: str, subject: str) -> _Board:
    _elections[settings.run, subject] += 1  # Several models in turn may fail alike.
    subject += f"-{_elections[settings.run, subject]}"
    return (_File if settings.logdir else _Store)(settings, kind, subject)


def _head_start_of_others(origin: dict[str, Any]) -> float:
    """In seconds. The less this rank looks like the cause, the longer it lets others go first."""
    if is_victim(origin) or origin["role"] in ("weight", "optimizer"):
        return 2.5
    if origin["role"] != "activation":
        return 1.5
    # In a pipeline, one stage's data and gradients come from another.
    if _came_from_outside(origin):
        return 1
    return 0 if origin["why"] else 0.5


def _came_from_outside(origin: dict[str, Any]) -> bool:
    """Whether it is an input of the model, or its op was given a bad value that is not a mask."""
    is_input = any(each["tensor"] == origin["tensor"] for each in origin["model_inputs"])
    return is_input or any(each.get("nan") or each.get("pos_inf") for each in origin["inputs"])


def _await_report(board: _Board, seconds: float) -> Report | None:
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(ValueError):  # It is not there, or only in part.
            return Report(**json.loads(board.read()))
        if time.monotonic() >= deadline:
            return None
        time.sleep(_POLL_SECONDS)
