"""Refuse requests that come too slowly or too often. Uvicorn alone would wait for ever."""

import asyncio
import math
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import httptools
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fedfit_core.support.errors import Refusal, RefusedError

TIMEOUT_SECONDS = 30.0
SLOWEST_BYTES_A_SECOND = 500

REQUESTS_A_SECOND = 200
BURST = 1000

_TOKENS_REMEMBERED = 20_000
_MOST_HEADER_BYTES = 64 * 2**10
_DEVICES_A_TURN = 4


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


class Turnstile:
    """Lets in a few devices' requests at each turn of the event loop, so that no turn is long."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._turns = app, asyncio.Semaphore(_DEVICES_A_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path", "").startswith("/v1/device/"):
            await self._turns.acquire()
            asyncio.get_running_loop().call_soon(self._turns.release)
        await self._app(scope, receive, send)


class WatchedConnection(HttpToolsProtocol):
    """Ends a connection whose request has no end of headers, or whose answer is not being read."""

    _header_timer: asyncio.TimerHandle | None = None
    _reader_timer: asyncio.TimerHandle | None = None
    _header_bytes: int | None = 0
    """None from the end of a request's headers to the end of its body."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._header_timer, self._reader_timer)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._header_bytes is not None:
            if self._header_bytes > _MOST_HEADER_BYTES:
                return self.transport.abort()
            self._header_bytes += len(data)
        self._received = data
        super().data_received(data)
        self._received = b""
        return None

    def _should_upgrade(self) -> bool:
        return self._get_upgrade() is not None

    def handle_websocket_upgrade(self) -> None:
        """Decline any upgrade, as to h2c. The parser would drop the body, so it starts again."""
        upgrade = sys.exception()
        assert isinstance(upgrade, httptools.HttpParserUpgrade)
        lines = [b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", self._received[upgrade.args[0] :]]))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_headers()

    def on_headers_complete(self) -> None:
        _cancel(self._header_timer)
        self._header_timer = self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        # The rest of a refused body may trickle in for ever.
        if self._header_bytes is None:
            self._expect_headers()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch_reader(math.inf)

    def _expect_headers(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(TIMEOUT_SECONDS, self.transport.close)

    def _watch_reader(self, unsent_before: float) -> None:
        _cancel(self._reader_timer)
        if (unsent := self.transport.get_write_buffer_size()) >= unsent_before:
            self.transport.abort()
        elif unsent:
            self._reader_timer = self.loop.call_later(
                2 * TIMEOUT_SECONDS, self._watch_reader, unsent
            )


def _cancel(*timers: asyncio.TimerHandle | None) -> None:
    for timer in filter(None, timers):
        timer.cancel()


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
