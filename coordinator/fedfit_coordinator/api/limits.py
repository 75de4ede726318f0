"""Refuse requests that come too slowly or too often. Uvicorn alone would wait for ever."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from fedfit_core.support.errors import Refusal, RefusedError

TIMEOUT_SECONDS = 30.0
SLOWEST_BYTES_A_SECOND = 500

REQUESTS_A_SECOND = 200
BURST = 1000

_TOKENS_REMEMBERED = 20_000


class SlowBodyLimit:
    """A body may pause for `TIMEOUT_SECONDS`, and must keep up a trickle on average."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        credit, is_whole = TIMEOUT_SECONDS, scope["type"] != "http"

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
            credit = min(TIMEOUT_SECONDS, credit - (time.monotonic() - began) + earned)
            is_whole = not message.get("more_body")
            return message

        await self._app(scope, receive_in_time, send)


class SlowHeaderLimit(H11Protocol):
    """Closes a connection that has begun no whole request within `TIMEOUT_SECONDS`."""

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
            self._timer = self.loop.call_later(TIMEOUT_SECONDS, self.transport.close)

    def _stop_watching(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


class Rates:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._rested_at = OrderedDict[str, float]()
        """When each token's allowance will be whole again."""

    def spend(self, token_hash: str) -> None:
        now = self._clock()
        rested_at = max(now, self._rested_at.get(token_hash, now)) + 1 / REQUESTS_A_SECOND
        if rested_at - now > BURST / REQUESTS_A_SECOND:
            raise RefusedError(
                Refusal.TOO_OFTEN, f"a token may make {REQUESTS_A_SECOND} requests a second"
            )
        self._rested_at[token_hash] = rested_at
        self._rested_at.move_to_end(token_hash)
        if len(self._rested_at) > _TOKENS_REMEMBERED:
            self._rested_at.popitem(last=False)
