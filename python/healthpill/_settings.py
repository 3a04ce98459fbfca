"""Who this trainer is and where its pills go, from arguments and the environment."""

import json
import logging
import operator
import os
import re
import socket
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from healthpill import _job
from healthpill._job import checksum, variable

_log = logging.getLogger("healthpill")

DEFAULT_PORT = 6064
DEFAULT_TLS_PORT = 6062
DEFAULT_LOGDIR = "healthpill-logs"
TLS_SCHEME = "grpcs://"
_SAVE_BYTES = 64 << 20
_CONNECTING_SECONDS = 1
_LONGEST_FOLDER_NAME = 48  # Characters, of up to four bytes each.

OnFailure = str | Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Settings:
    address: str  # HOST:PORT, after TLS_SCHEME if it has TLS.
    logdir: Path | None  # If it is set, there is no address.
    run: str
    fallback_run: str
    rank: int
    ranks: int  # Of the job, or 0 if that is not known.
    token: str = field(repr=False)
    ca_file: str
    disabled: bool
    every: int
    send_every: int
    include: re.Pattern[str] | None
    on_failure: OnFailure
    watch_id: str  # Of the `healthpill watch` that started this process.
    detail: str  # "auto" allows light steps and summaries, and "full" keeps all of a watched step.
    save_bytes: int  # The most of a failing step's tensors that are saved.
    process: str  # Shared by the models of one process, which are judged together.

    @property
    def folder(self) -> Path:
        """Of the run's files. Its name is only for people, since the files name the run."""
        assert self.logdir is not None
        name = re.sub(r"^\.|[^\w.+=@,-]", "_", self.run)[:_LONGEST_FOLDER_NAME]
        return self.logdir / (name if name == self.run else f"{name}-{checksum(self.run)}")


def resolve(
    address: str | None = None,
    run: str | None = None,
    *,
    rank: int | None = None,
    every: int = 1,
    send_every: int = 1,
    include: str | re.Pattern[str] | None = None,
    logdir: str | os.PathLike[str] | None = None,
    on_failure: OnFailure | None = None,
    detail: str | None = None,
    save_bytes: int | None = None,
    is_of_model: bool = False,
) -> Settings:
    """An argument wins over the environment. Raises ValueError for one that cannot be meant."""
    try:
        pattern = re.compile(include) if include else None
    except re.error as error:
        raise ValueError(f"include={include!r} is not a regular expression: {error}") from None
    disabled = variable("HEALTHPILL_DISABLE").lower() not in ("", "0", "false", "no", "off")
    if address and logdir:
        raise ValueError("pills go to a server or to files, so give address= or logdir=, not both")
    folder = "" if address else os.fspath(logdir or "").strip() or variable("HEALTHPILL_LOGDIR")
    address = address or variable("HEALTHPILL_ADDRESS")
    if is_of_model and not (disabled or folder or address or _is_default_server_listening()):
        folder = DEFAULT_LOGDIR
        _log.warning(
            "healthpill: no server is listening on port %d, so pills go to %s",
            DEFAULT_PORT,
            os.path.abspath(folder),
        )
    has_server = not disabled and not folder
    named = ("" if run is None else str(run)).strip() or variable("HEALTHPILL_RUN")
    limit = (variable("HEALTHPILL_SAVE_BYTES") or _SAVE_BYTES) if save_bytes is None else save_bytes
    process = _job.process() if is_of_model else ""
    fallback_run = _job.name() or (process and _job.name_of_process(process))
    return Settings(
        address=_clean_address(str(address)) if has_server else "",
        logdir=Path(os.path.abspath(os.path.expanduser(folder))) if folder else None,
        run=(named or fallback_run or _job.unique_name()) if folder else named,
        fallback_run=fallback_run,
        rank=_at_least(0, "rank", _job.rank() if rank is None else rank),
        ranks=_job.ranks(),
        token=_token() if has_server else "",
        ca_file=os.path.expanduser(variable("HEALTHPILL_CA_FILE")),
        disabled=disabled,
        every=_at_least(1, "every", every),
        send_every=_at_least(1, "send_every", send_every),
        include=pattern,
        on_failure=_clean_on_failure(on_failure or variable("HEALTHPILL_ON_FAILURE") or "report"),
        watch_id=re.sub(r"\W", "", variable("HEALTHPILL_WATCH_ID")),
        detail=_clean_detail(detail),
        save_bytes=_at_least(0, "save_bytes", limit),
        process=process,
    )


def options_of_watch() -> dict[str, Any]:
    """Those of the `healthpill watch` that started this process, as a client's arguments."""
    return dict(json.loads(variable("HEALTHPILL_WATCH_OPTIONS") or "{}"))


def _is_default_server_listening() -> bool:
    try:
        socket.create_connection(("localhost", DEFAULT_PORT), _CONNECTING_SECONDS).close()
    except OSError:
        return False
    return True


def _token() -> str:
    token = variable("HEALTHPILL_TOKEN").removeprefix("\N{BYTE ORDER MARK}").strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("HEALTHPILL_TOKEN may hold only printable ASCII, which is all gRPC sends")
    return token


def _at_least(least: int, name: str, typed: int | str) -> int:
    """Text is taken too, as it comes from the environment or a command line."""
    try:
        value = int(typed) if isinstance(typed, str) else operator.index(typed)
    except ValueError:
        raise ValueError(f"{name} is {typed!r}, and must be a whole number") from None
    if value < least:
        raise ValueError(f"{name} is {value}, and must be {least} or more")
    return value


def _clean_address(typed: str) -> str:
    text = typed.strip()
    if text.isdecimal():
        text = f":{int(text)}"
    try:
        url = urllib.parse.urlsplit(text if "://" in text else f"grpc://{text}")
        host, port = url.hostname or "localhost", url.port
    except ValueError:
        raise ValueError(f"the address {typed!r} is not HOST:PORT or [IPV6]:PORT") from None
    has_tls = url.scheme in ("grpcs", "https")
    is_known = has_tls or url.scheme in ("grpc", "http")
    if not is_known or url.path.strip("/") or re.search(r"\s", host):
        raise ValueError(f"the address {typed!r} is not HOST:PORT; a run's name goes in run=")
    if ":" in host:
        host = f"[{host}]"
    if has_tls:
        return f"{TLS_SCHEME}{host}:{port or DEFAULT_TLS_PORT}"
    return f"{host}:{port or DEFAULT_PORT}"


def _clean_on_failure(typed: OnFailure) -> OnFailure:
    if callable(typed):
        return typed
    if (choice := str(typed).strip().lower()) not in ("report", "raise", "skip"):
        raise ValueError(
            f"on_failure is {typed!r}, and must be 'report', 'raise', 'skip' or a function"
        )
    return choice


def _clean_detail(typed: str | None) -> str:
    choice = "" if typed is None else str(typed).strip().lower()
    if choice not in ("", "auto", "full"):
        raise ValueError(f"detail is {typed!r}, and must be 'auto' or 'full'")
    return choice or "auto"
