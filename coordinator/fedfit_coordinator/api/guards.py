"""Who is calling. It is settled before any body is read, and before the route's own checks."""

import hmac
import re
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from fedfit_coordinator.api.context import Service
from fedfit_coordinator.logs import request_id
from fedfit_coordinator.store.operations import Actor
from fedfit_coordinator.store.records import Device
from fedfit_coordinator.store.tokens import hash_token
from fedfit_core.messages.protocol import PROTOCOL, PROTOCOL_HEADER
from fedfit_core.support.errors import Cause, Refusal, RefusedError

Guard = Callable[[Service, Request, str], Awaitable[object]]
"""Returns the caller that a token stands for, or raises."""

_BEARER = HTTPBearer(auto_error=False)


def guarded_router(guard: Guard, prefix: str, tag: str) -> APIRouter:
    """A dependency would do this too late: FastAPI reads and parses a declared body first."""

    class GuardedRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guard_and_handle(request: Request) -> Response:
                if (bearer := await _BEARER(request)) is None:
                    message = "send a token as 'Authorization: Bearer TOKEN'"
                    raise RefusedError(Refusal.UNAUTHORISED, message, Cause.NO_TOKEN)
                service: Service = request.app.state.service
                service.rates.spend(hash_token(bearer.credentials.partition(".")[0]))
                request.state.caller = await guard(service, request, bearer.credentials)
                return await handle(request)

            return guard_and_handle

    # The dependency only puts the scheme into the OpenAPI document.
    return APIRouter(
        prefix=prefix, tags=[tag], route_class=GuardedRoute, dependencies=[Depends(_BEARER)]
    )


async def admin(service: Service, request: Request, token: str) -> Actor:
    """A read-only token may use GET."""
    _require_in_time(request.headers.get("Not-After", ""))
    if hmac.compare_digest(hash_token(token), service.admin_token_hash):
        return Actor("the first admin token", request_id.get())
    found = await run_in_threadpool(service.coordinator.access.recognise, token, ("admin", "read"))
    if found.role == "read" and request.method != "GET":
        raise RefusedError(Refusal.FORBIDDEN, "that token is read-only")
    label = f" ({found.label})" if found.label else ""
    return Actor(f"token {found.id}{label}", request_id.get(), found.role)


def _require_in_time(not_after: str) -> None:
    """A coordinator that was frozen must not act on what its admin has long given up on."""
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", not_after) and time.time() > float(not_after):
        raise RefusedError(Refusal.TOO_SLOW, "the request came too late, so nothing was changed")


async def joiner(service: Service, request: Request, token: str) -> int:
    _require_protocol(request)
    return (await service.for_device(service.coordinator.access.recognise, token, ("join",))).id


async def device(service: Service, request: Request, token: str) -> Device:
    _require_protocol(request)
    return await service.for_device(service.coordinator.registry.device_for, token)


def _require_protocol(request: Request) -> None:
    """The first two releases spoke protocol 1, and sent no header."""
    spoken = request.headers.get(PROTOCOL_HEADER, "1")
    if spoken != str(PROTOCOL):
        is_newer = re.fullmatch(r"[0-9]{1,9}", spoken) and int(spoken) > PROTOCOL
        older, newer = "this device", "the coordinator"
        if is_newer:
            older, newer = newer, older
        raise RefusedError(
            Refusal.UPGRADE_REQUIRED,
            f"upgrade fedfit on {older}: {newer} has a later release. "
            "Any model that the device has goes on predicting",
        )


async def _caller(request: Request) -> Any:
    return request.state.caller


By = Annotated[Actor, Depends(_caller)]
JoinTokenId = Annotated[int, Depends(_caller)]
Caller = Annotated[Device, Depends(_caller)]
