"""Run the application on uvicorn."""

import errno
import ipaddress
import os
import socket
import ssl
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import uvicorn
from fastapi import FastAPI

from fedfit_coordinator.api.limits import WatchedConnection
from fedfit_core.support.errors import InputError
from fedfit_core.support.process import collect_rarely, keep_freed_memory


class Tls(NamedTuple):
    certificate: Path
    key: Path | None
    """None if the certificate's file holds it too."""


class Server(uvicorn.Server):
    """Takes its port at once, so that a busy one is a clear error and port 0 has a known URL."""

    def __init__(
        self, app: FastAPI, host: str, port: int, tls: Tls | None = None, keep_alive: int = 650
    ) -> None:
        config = uvicorn.Config(
            app,
            http=WatchedConnection,
            ws="none",
            ssl_certfile=tls and tls.certificate,
            ssl_keyfile=tls and tls.key,
            log_config=None,
            log_level="warning",
            # Longer than a client or a balancer keeps an idle connection, so that it closes first.
            timeout_keep_alive=keep_alive,
            proxy_headers=False,
            access_log=False,
            timeout_graceful_shutdown=10,
        )
        if tls:
            _check(tls)
        super().__init__(config)
        self._app = app
        self._listener = _listen(host, port)
        address = f"[{host}]" if ":" in host else host
        bound_to, port, *_ = self._listener.getsockname()
        self.url = f"{'https' if tls else 'http'}://{address}:{port}"
        self.is_loopback = ipaddress.ip_address(bound_to).is_loopback

    def serve_until_stopped(self) -> None:
        # With the usual 5 ms, each query of a request waits that long behind every busy thread.
        sys.setswitchinterval(0.0005)
        keep_freed_memory()
        collect_rarely()
        _allow_more_open_files()
        self.run([self._listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Ends the long polls, which uvicorn would otherwise wait out.
        self._app.state.service.sweeper.stop()
        await super().shutdown(sockets)


def _allow_more_open_files() -> None:
    """Each waiting device holds a connection, and the usual limit is 256 or 1,024."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS names no hard limit, and yet has one.
    for wanted in (hard, 2**20, 61_440, 24_576, 10_240):
        if wanted > soft >= 0:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                break


def _check(tls: Tls) -> None:
    try:
        # An empty password, or an encrypted key would prompt for one.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*tls, password=lambda: "")
    except OSError as error:
        reason = error.strerror
        if isinstance(error, ssl.SSLError):
            reason = "they must be a PEM certificate and its own, unencrypted key"
        raise InputError(
            f"cannot use {tls.certificate} and {tls.key or 'its key'}: {reason}"
        ) from error


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        reason = error.strerror
        if error.errno == errno.EADDRINUSE:
            reason = f"{os.strerror(error.errno)}; choose another --port"
        raise InputError(f"cannot listen on {host}, port {port}: {reason}") from error
    # Inherited by each connection. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
