"""The outermost layer: each request gets an id, a log line and a count, whatever becomes of it."""

import logging
import re
import secrets
import time
from http import HTTPMethod

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedfit_coordinator.admin.metrics import Metrics
from fedfit_coordinator.logs import request_id
from fedfit_core.messages.protocol import PROTOCOL, PROTOCOL_HEADER

_HEADER = "X-Request-ID"
_ON_EVERY_ANSWER = {"X-Content-Type-Options": "nosniff", PROTOCOL_HEADER: str(PROTOCOL)}
_PLAIN_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)

logger = logging.getLogger("fedfit_coordinator.requests")


class Tracing:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get(_HEADER, "")
        own_id = given if _PLAIN_ID.fullmatch(given) else secrets.token_hex(8)
        began, status, outside = time.perf_counter(), 500, request_id.set(own_id)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update({_HEADER: own_id, **_ON_EVERY_ANSWER})
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            logger.exception("request %s failed", own_id)
        finally:
            self._record(scope, status, time.perf_counter() - began)
            request_id.reset(outside)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # The route and not the path, which is the caller's text and could even hold a token.
        route = getattr(scope.get("route"), "path", "other")
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        self._metrics.requests.labels(method, route, status).inc()
        self._metrics.request_seconds.labels(method, route).observe(seconds)
        if logger.isEnabledFor(logging.DEBUG):
            name = scope.get("path_params", {}).get("name") if status < 400 else None
            fields = {"method": method, "route": route, "status": status, "federation": name}
            extra = {"fields": fields | {"seconds": round(seconds, 4)}}
            logger.debug(
                "%s %s: %d, request %s", method, route, status, request_id.get(), extra=extra
            )
