"""Every error response, in one shape (RFC 9457)."""

import logging
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import OperationalError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fedfit_core.errors import InputError, Refusal, RefusedError
from fedfit_core.records import describe_mistakes

logger = logging.getLogger(__name__)

_STATUS: dict[str, int] = {
    Refusal.UNAUTHORISED: 401,
    Refusal.NOT_FOUND: 404,
    Refusal.CONFLICT: 409,
    Refusal.ROUND_CLOSED: 409,
    Refusal.TOO_LARGE: 413,
    Refusal.INVALID: 422,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "5"}}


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

    @app.exception_handler(OperationalError)
    def unavailable(_: Request, error: OperationalError) -> JSONResponse:
        logger.error("the database failed: %s", error.orig)
        return _problem(503, "unavailable", "the coordinator's database is not available")


def _problem(status: int, code: str, detail: str) -> JSONResponse:
    return JSONResponse(
        {"title": HTTPStatus(status).phrase, "status": status, "code": code, "detail": detail},
        status,
        _HEADERS.get(status),
        media_type="application/problem+json",
    )
