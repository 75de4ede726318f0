"""What load balancers and operators see: health, metrics, and a trace of each request."""

import logging
import re
import secrets
import time
from http import HTTPMethod

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedfit_coordinator.admin.metrics import Metrics
from fedfit_coordinator.api import guards
from fedfit_coordinator.api.context import Running
from fedfit_coordinator.logs import request_id
from fedfit_core.messages.protocol import PROTOCOL, PROTOCOL_HEADER
from fedfit_core.support.errors import Refusal, RefusedError
from fedfit_core.support.tokens import AUTHORITY_PATH, PROOF_HEADER, fingerprint_of

_HEADER = "X-Request-ID"
_ON_EVERY_ANSWER = {"X-Content-Type-Options": "nosniff", PROTOCOL_HEADER: str(PROTOCOL)}
_PLAIN_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)

logger = logging.getLogger("fedfit_coordinator.requests")

public = APIRouter(tags=["health"])
router = guards.guarded_router(guards.admin, "", "health")
ROUTERS = (public, router)


class Tracing:
    """An outer layer: each request gets an id, a log line and a count, whatever becomes of it."""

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


class MetricsResponse(Response):
    media_type = CONTENT_TYPE_PLAIN_0_0_4


@public.head("/healthz", include_in_schema=False)
@public.get("/healthz")
async def liveness() -> dict[str, str]:
    """The process answers. A restart would not mend a database, so none is asked."""
    return {"status": "ok"}


@public.head("/readyz", include_in_schema=False)
@public.get("/readyz")
def readiness(service: Running) -> dict[str, str]:
    """503 while the database is away, or the coordinator is stopping."""
    if service.sweeper.stopping:
        raise RefusedError(Refusal.UNAVAILABLE, "the coordinator is stopping")
    service.coordinator.inspection.check_database()
    return {"status": "ok"}


@router.get("/metrics", response_class=MetricsResponse)
def read_metrics(service: Running) -> Response:
    """For Prometheus, with a read-only token."""
    return MetricsResponse(generate_latest(service.metrics.registry))


@public.get(f"/{AUTHORITY_PATH}", response_class=Response)
def read_authority(service: Running) -> Response:
    """The certificate of this coordinator's own authority. Tokens end in its SHA-256."""
    certificate = service.coordinator.access.authority().certificate
    proof = {PROOF_HEADER: service.prove(fingerprint_of(certificate))}
    return Response(certificate, headers=proof, media_type="application/x-pem-file")
