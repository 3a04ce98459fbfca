"""The transport to a server, by gRPC."""

import contextlib
import math
import os
import queue
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from healthpill import _wire
from healthpill._settings import TLS_SCHEME, Settings
from healthpill._transport import TransportError

# gRPC's fork handlers print a line for each of a DataLoader's workers, and start threads in them
# for a connection that they never use. It reads this setting once, when it starts.
_FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"
_is_users_choice = _FORK_SUPPORT in os.environ
os.environ.setdefault(_FORK_SUPPORT, "0")
import grpc  # noqa: E402

grpc.insecure_channel("localhost").close()  # Starts gRPC, and connects to nothing.
if not _is_users_choice:
    del os.environ[_FORK_SUPPORT]
_STARTED_IN = None if os.environ.get(_FORK_SUPPORT, "0").lower() in ("1", "true") else os.getpid()

_RETRY_PAUSE = 0.25
_TLS_RETRY_PAUSE = 2.0  # Each try parses all the authorities.
_HANDSHAKE_SECONDS = 20
# For a Python whose OpenSSL was built for another system.
_SYSTEM_CA_FILES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # A cluster's proxy is for the internet.
    ("grpc.keepalive_time_ms", 30_000),  # A server's machine may vanish without a word.
    ("grpc.use_local_subchannel_pool", 1),  # Or else a new channel inherits the old one's backoff.
)


class Server:
    """One stream at a time, with one batch in flight."""

    heartbeat_seconds = math.inf  # The stream itself shows that we live.

    def __init__(self, settings: Settings, trainer: Any) -> None:
        if _STARTED_IN not in (None, os.getpid()):
            raise RuntimeError(
                "healthpill cannot reach a server from this process, which was forked after its "
                "parent had started gRPC; give a logdir, or start the process with 'spawn'"
            )
        has_tls = settings.address.startswith(TLS_SCHEME)
        self.name = f"the server at {settings.address}"
        self.retry_seconds = _TLS_RETRY_PAUSE if has_tls else _RETRY_PAUSE
        self._settings = settings
        self._trainer = trainer
        self._stream = contextlib.ExitStack()
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._call: Any = None

    def connect(self) -> None:
        with self._explaining_errors():
            channel = self._stream.enter_context(_open_channel(self._settings))
            self._requests = queue.SimpleQueue()
            self._stream.callback(self._requests.put, None)
            token = self._settings.token
            log = channel.stream_stream(_wire.METHOD, None, _wire.Acknowledgement.FromString)
            metadata = [("authorization", f"Bearer {token}")] if token else []
            self._call = log(iter(self._requests.get, None), metadata=metadata)
        self.send(_wire.Batch(trainer=self._trainer).SerializeToString())

    def send(self, batch: bytes) -> None:
        with self._explaining_errors():
            self._requests.put(batch)
            next(self._call)

    def cancel(self) -> None:
        if self._call is not None:
            self._call.cancel()

    def close(self, unsent: bytes) -> None:
        self._stream.close()

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._stream.close()
            raise TransportError(_trouble(error)) from None


def _open_channel(settings: Settings) -> Any:
    target = settings.address.removeprefix(TLS_SCHEME)
    if target == settings.address:
        return grpc.insecure_channel(target, _CHANNEL_OPTIONS)
    authorities = _checked_authorities(target, settings.ca_file or _system_ca_file())
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(authorities), _CHANNEL_OPTIONS)


def _system_ca_file() -> str:
    """Left to itself, gRPC would trust a list of its own."""
    for file in (ssl.get_default_verify_paths().cafile, *_SYSTEM_CA_FILES):
        if file and os.path.isfile(file):
            return file
    raise TransportError(
        "cannot be checked, as the system lists no authorities; set HEALTHPILL_CA_FILE"
    )


def _checked_authorities(target: str, file: str) -> bytes:
    """Tries a handshake, since gRPC would print a line of its own for each one that fails."""
    host, _, port = target.rpartition(":")
    host = host.strip("[]")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols(["h2"])
    try:
        context.load_verify_locations(file)
        authorities = Path(file).read_bytes()
    except OSError as error:
        why = "it is no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise TransportError(
            f"cannot be checked by {file!r} ({why}); set HEALTHPILL_CA_FILE"
        ) from None
    try:
        with socket.create_connection((host, int(port)), _HANDSHAKE_SECONDS) as connection:
            context.wrap_socket(connection, server_hostname=host).close()
    except ssl.SSLCertVerificationError as error:
        raise TransportError(
            f"has a certificate that is not trusted ({error.verify_message}); it must be for "
            f"{host}, from an authority in {file!r} or another HEALTHPILL_CA_FILE"
        ) from None
    except ssl.SSLError as error:
        raise TransportError(f"does not speak TLS ({error.reason}); give its --tls_port") from None
    except OSError as error:
        raise TransportError(f"is not available ({error})") from None
    return authorities


def _trouble(error: Any) -> str:
    if isinstance(error, TransportError):
        return str(error)
    if isinstance(error, StopIteration):
        return "ended the stream"
    if not isinstance(error, grpc.RpcError):
        return f"cannot be sent to ({error!r})"
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        return f"is not available ({error.details()})"
    return f"refuses this trainer ({error.code().name}: {error.details()})"
