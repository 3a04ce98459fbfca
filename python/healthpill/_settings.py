"""Who this trainer is and where its server is, from arguments and the environment."""

import multiprocessing
import operator
import os
import re
import socket
import sys
import urllib.parse
from dataclasses import dataclass, field

DEFAULT_PORT = 6064
DEFAULT_TLS_PORT = 6062
TLS_SCHEME = "grpcs://"
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


@dataclass(frozen=True)
class Settings:
    address: str  # HOST:PORT, after TLS_SCHEME if it has TLS.
    run: str
    fallback_run: str
    rank: int
    token: str = field(repr=False)
    ca_file: str
    disabled: bool
    every: int
    send_every: int
    include: re.Pattern[str] | None


def resolve(
    address: str | None = None,
    run: str | None = None,
    rank: int | None = None,
    every: int = 1,
    send_every: int = 1,
    include: str | re.Pattern[str] | None = None,
) -> Settings:
    """An argument wins over the environment. Raises ValueError for one that cannot be meant."""
    try:
        pattern = re.compile(include) if include else None
    except re.error as error:
        raise ValueError(f"include={include!r} is not a regular expression: {error}") from None
    disabled = _variable("HEALTHPILL_DISABLE").lower() not in ("", "0", "false", "no", "off")
    return Settings(
        address="" if disabled else _clean_address(str(address or _variable("HEALTHPILL_ADDRESS"))),
        run=(run or "").strip() or _variable("HEALTHPILL_RUN"),
        fallback_run=_job_name(),
        rank=_at_least(0, "rank", _rank() if rank is None else rank),
        token="" if disabled else _token(),
        ca_file=os.path.expanduser(_variable("HEALTHPILL_CA_FILE")),
        disabled=disabled,
        every=_at_least(1, "every", every),
        send_every=_at_least(1, "send_every", send_every),
        include=pattern,
    )


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _token() -> str:
    token = _variable("HEALTHPILL_TOKEN").removeprefix("\N{BYTE ORDER MARK}").strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("HEALTHPILL_TOKEN may hold only printable ASCII, which is all gRPC sends")
    return token


def _at_least(least: int, name: str, value: int) -> int:
    if operator.index(value) < least:
        raise ValueError(f"{name} is {value}, and must be {least} or more")
    return operator.index(value)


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


def _torch_rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return int(distributed.get_rank())


def _rank() -> int:
    if (rank := _torch_rank()) is not None:
        return rank
    return next((int(text) for text in map(_variable, _RANK_VARIABLES) if text.isdecimal()), 0)


def _job_name() -> str:
    """A name that all ranks of a job arrive at by themselves, or nothing."""
    if job := _variable("SLURM_JOB_ID"):
        return f"slurm-{job}"
    torchrun = _variable("TORCHELASTIC_RUN_ID")
    if torchrun not in ("", "none"):
        return f"torchrun-{torchrun}"
    host = socket.gethostname()
    if torchrun and _variable("LOCAL_WORLD_SIZE") == _variable("WORLD_SIZE"):
        return f"torchrun-{host}-{os.getppid()}"
    if master := _variable("MASTER_ADDR"):
        is_local = master in ("localhost", "127.0.0.1", "::1")
        return f"job-{host if is_local else master}-{_variable('MASTER_PORT')}"
    parent = multiprocessing.parent_process()
    return f"job-{host}-{parent.pid}" if parent and _torch_rank() is not None else ""
