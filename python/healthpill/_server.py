"""Sends the recorder's batches to a server, by gRPC."""

import os
import queue
import socket
import ssl
import threading
from pathlib import Path
from typing import Any

from healthpill._native import Link
from healthpill._settings import TLS_SCHEME, Settings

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

_LOG = "/healthpill.v1.Collector/Log"
_RECALL = "/healthpill.v1.Collector/Recall"
_RECALL_SECONDS = 3
_RETRY_PAUSE = 0.25
_TLS_RETRY_PAUSE = 2.0  # Each try parses all the authorities.
_HANDSHAKE_SECONDS = 20
# For a Python whose OpenSSL was built for another system.
_SYSTEM_CA_FILES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # A cluster's proxy is for the internet.
    ("grpc.keepalive_time_ms", 30_000),  # A server's machine may vanish without a word.
    ("grpc.max_receive_message_length", 64 << 20),  # For a resumed trainer's earlier steps.
    ("grpc.use_local_subchannel_pool", 1),  # Or else a new channel inherits the old one's backoff.
)


class TransportError(Exception):
    """Its text follows the server's name in a warning."""


class Server:
    """One stream at a time, with one batch in flight, on a thread of its own."""

    def __init__(self, settings: Settings) -> None:
        if _STARTED_IN not in (None, os.getpid()):
            raise RuntimeError(
                "healthpill cannot reach a server from this process, which was forked after its "
                "parent had started gRPC; give a logdir, or start the process with 'spawn'"
            )
        self._settings = settings
        self._metadata = [("authorization", f"Bearer {settings.token}")] if settings.token else []
        self._call: Any = None

    def start(self, link: Link) -> None:
        self._thread = threading.Thread(
            target=self._keep_sending, args=(link,), name="healthpill-grpc", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        """Once the link is stopped, this ends a call that is still waiting."""
        if self._call is not None:
            self._call.cancel()
        self._thread.join(0.2)

    def recall(self, resumption: bytes) -> bytes:
        with _open_channel(self._settings, _RECALL_SECONDS) as channel:
            call = channel.unary_unary(_RECALL)
            return bytes(call(resumption, timeout=_RECALL_SECONDS, metadata=self._metadata))

    def _keep_sending(self, link: Link) -> None:
        has_tls = self._settings.address.startswith(TLS_SCHEME)
        pause = _TLS_RETRY_PAUSE if has_tls else _RETRY_PAUSE
        while True:
            try:
                return self._stream(link)
            except Exception as error:  # Nobody else would send, or say why not.
                if not link.note_failure(_trouble(error), pause):
                    return

    def _stream(self, link: Link) -> None:
        """Returns when the link is stopped."""
        requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        with _open_channel(self._settings) as channel:
            try:
                log = channel.stream_stream(_LOG)
                self._call = log(iter(requests.get, None), metadata=self._metadata)
                requests.put(link.introduction)
                next(self._call)
                link.note_connected()
                while (batch := link.await_batch()) is not None:
                    requests.put(batch)
                    next(self._call)
                    link.acknowledge()
            finally:
                requests.put(None)


def _open_channel(settings: Settings, seconds: float = _HANDSHAKE_SECONDS) -> Any:
    target = settings.address.removeprefix(TLS_SCHEME)
    if target == settings.address:
        return grpc.insecure_channel(target, _CHANNEL_OPTIONS)
    authorities = _checked_authorities(target, settings.ca_file or _system_ca_file(), seconds)
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(authorities), _CHANNEL_OPTIONS)


def _system_ca_file() -> str:
    """Left to itself, gRPC would trust a list of its own."""
    for file in (ssl.get_default_verify_paths().cafile, *_SYSTEM_CA_FILES):
        if file and os.path.isfile(file):
            return file
    raise TransportError(
        "cannot be checked, as the system lists no authorities; set HEALTHPILL_CA_FILE"
    )


def _checked_authorities(target: str, file: str, seconds: float) -> bytes:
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
        with socket.create_connection((host, int(port)), seconds) as connection:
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
