"""Every error response, in one shape (RFC 9457)."""

import logging
import random
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fedfit_coordinator.store.database import OUTAGES, first_line
from fedfit_core.errors import InputError, Refusal, RefusedError
from fedfit_core.records import describe_mistakes

logger = logging.getLogger(__name__)

_STATUS: dict[str, int] = {
    Refusal.UNAUTHORISED: 401,
    Refusal.FORBIDDEN: 403,
    Refusal.NOT_FOUND: 404,
    Refusal.TOO_SLOW: 408,
    Refusal.CONFLICT: 409,
    Refusal.COPIED: 409,
    Refusal.ROUND_CLOSED: 409,
    Refusal.TOO_LARGE: 413,
    Refusal.INVALID: 422,
    Refusal.TOO_OFTEN: 429,
    Refusal.UNAVAILABLE: 503,
}


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(RefusedError)
    def refused(_: Request, error: RefusedError) -> JSONResponse:
        return _problem(_STATUS[error.code], error.code, error.detail)

    @app.exception_handler(InputError)
    def invalid(_: Request, error: InputError) -> JSONResponse:
        return _problem(422, Refusal.INVALID, str(error))

    @app.exception_handler(RequestValidationError)
    def malformed(_: Request, error: RequestValidationError) -> JSONResponse:
        # FastAPI's own handler echoes the input, and fails on a NaN in it.
        return _problem(422, Refusal.INVALID, describe_mistakes(error.errors()))

    @app.exception_handler(HTTPException)
    def unrouted(request: Request, error: HTTPException) -> JSONResponse:
        code = next((code for code, status in _STATUS.items() if status == error.status_code), None)
        detail = error.detail
        if code == Refusal.NOT_FOUND:
            detail = (
                f"there is no route {request.url.path[:200]}; the coordinator's URL has no path"
            )
        response = _problem(error.status_code, code or Refusal.INVALID, detail)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    def abandoned(_: Request, __: ClientDisconnect) -> JSONResponse:
        return _problem(400, Refusal.INVALID, "the request was cut short")

    def unavailable(_: Request, error: Exception) -> JSONResponse:
        logger.error("the database failed: %s", first_line(getattr(error, "orig", error)))
        return _problem(503, Refusal.UNAVAILABLE, "the coordinator's database is not available")

    for outage in OUTAGES:
        app.add_exception_handler(outage, unavailable)


def _problem(status: int, code: str, detail: str) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else {}
    if code in (Refusal.TOO_OFTEN, Refusal.UNAVAILABLE):
        # At random, so that a fleet does not come back in step.
        headers["Retry-After"] = str(random.randint(1, 5))
    # JSON can spell half of a surrogate pair, which UTF-8 cannot.
    detail = detail.encode(errors="backslashreplace").decode()
    return JSONResponse(
        {"title": HTTPStatus(status).phrase, "status": status, "code": code, "detail": detail},
        status,
        headers,
        media_type="application/problem+json",
    )
