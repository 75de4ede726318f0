"""Run the application on uvicorn."""

import errno
import os
import socket

import uvicorn
from fastapi import FastAPI

from fedfit_core.errors import InputError


class Server(uvicorn.Server):
    """Takes its port at once, so that a busy one is a clear error and port 0 has a known URL."""

    def __init__(self, app: FastAPI, host: str, port: int) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            # Longer than a client keeps an idle connection, so that the client closes first.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=10,
        )
        super().__init__(config)
        self._app = app
        self._listener = _listen(host, port)
        address = f"[{host}]" if ":" in host else host
        self.url = f"http://{address}:{self._listener.getsockname()[1]}"

    def serve_until_stopped(self) -> None:
        self.run([self._listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Ends the long polls, which uvicorn would otherwise wait out.
        self._app.state.service.sweeper.stop()
        await super().shutdown(sockets)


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
