"""The socket, and uvicorn on it."""

import contextlib
import errno
import resource
import socket
import ssl
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.config import create_ssl_context

from trueodds.engine import StartupError
from trueodds.server.flags import ServeFlags
from trueodds.server.http.connection import BoundedHttp

# After the drain, for the last error events to leave.
_FLUSH_SECONDS = 2


class Listener:
    """Takes the port at once, so that no model loads in vain. Connections are refused until `listen`."""

    def __init__(self, flags: ServeFlags) -> None:
        self._flags = flags
        self._tls = _read_tls_files(flags)
        self._socket = _bind(flags.host, flags.port)
        self.port: int = self._socket.getsockname()[1]

    def release(self) -> None:
        self._socket.close()

    def listen(self) -> socket.socket:
        _raise_open_file_limit()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Linux then drops a peer that has vanished or has stopped reading, and with it all that the request held.
            milliseconds = min(round(self._flags.client_timeout * 1000), 2**31 - 1)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self._socket.listen()
        return self._socket

    def server(self, app: ASGIApp) -> uvicorn.Server:
        flags = self._flags
        config = uvicorn.Config(
            app,
            http=BoundedHttp,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=max(round(flags.client_timeout), 1),
            timeout_graceful_shutdown=_FLUSH_SECONDS,
        )
        config.load()
        config.ssl = self._tls
        return _ServerWithoutSignals(config)


def _read_tls_files(flags: ServeFlags) -> ssl.SSLContext | None:
    if not flags.ssl_certfile:
        return None
    try:
        return create_ssl_context(
            flags.ssl_certfile,
            flags.ssl_keyfile,
            password="none",  # Without one, OpenSSL would wait for an encrypted key's to be typed.
            ssl_version=ssl.PROTOCOL_TLS_SERVER,
            cert_reqs=ssl.CERT_REQUIRED if flags.ssl_ca_certs else ssl.CERT_NONE,
            ca_certs=flags.ssl_ca_certs,
            ciphers=None,  # Python's own choice.
        )
    except OSError as error:
        raise StartupError(
            "Cannot set up TLS: --ssl-certfile and --ssl-ca-certs must be PEM certificates, "
            f"and --ssl-keyfile the first one's unencrypted key ({error.strerror})."
        ) from error


class _ServerWithoutSignals(uvicorn.Server):
    """uvicorn would cancel open streams without a word, and then die of the signal."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _bind(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # The last run's connections may linger.
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"Port {port} on {host} is in use; choose another with --port.") from error
        raise StartupError(f"Cannot listen on {host} port {port}: {getattr(error, 'strerror', error)}.") from error
    # Two sockets that both allow reuse may share a port until one listens.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
    return listener


def _raise_open_file_limit() -> None:
    """Each client is a file, and the usual soft limit of 1,024 is below the queue's length."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, 65_536 if hard == resource.RLIM_INFINITY else hard), hard)
        )
