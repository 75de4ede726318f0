"""Give up on a request that arrives too slowly. Uvicorn alone would wait for ever."""

import asyncio
import time
from typing import Any

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

PATIENCE_SECONDS = 30.0
SLOWEST_BYTES_A_SECOND = 500


class SlowBodyLimit:
    """A body may pause for `PATIENCE_SECONDS`, and must keep up a trickle on average."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        credit, is_whole = PATIENCE_SECONDS, scope["type"] != "http"

        async def receive_in_time() -> Message:
            nonlocal credit, is_whole
            if is_whole:
                return await receive()
            began = time.monotonic()
            try:
                async with asyncio.timeout(credit):
                    message = await receive()
            except TimeoutError:
                detail, headers = "the request's body came too slowly", {"Connection": "close"}
                raise HTTPException(408, detail, headers) from None
            earned = len(message.get("body", b"")) / SLOWEST_BYTES_A_SECOND
            credit = min(PATIENCE_SECONDS, credit - (time.monotonic() - began) + earned)
            is_whole = not message.get("more_body")
            return message

        await self._app(scope, receive_in_time, send)


class SlowHeaderLimit(H11Protocol):
    """Closes a connection that has begun no whole request within `PATIENCE_SECONDS`."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watching()
        super().connection_lost(exc)

    def _watch(self) -> None:
        if self.cycle is not None and not self.cycle.response_complete:
            self._stop_watching()
        elif self._timer is None:
            self._timer = self.loop.call_later(PATIENCE_SECONDS, self.transport.close)

    def _stop_watching(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
