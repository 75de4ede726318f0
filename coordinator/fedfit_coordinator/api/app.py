"""The FastAPI application, with the dashboard and the API's own page."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp, Scope

from fedfit_coordinator.admin.metrics import Metrics
from fedfit_coordinator.api import admin_routes, device_routes, monitoring, openapi, problems
from fedfit_coordinator.api.bodies import BodyBuffers
from fedfit_coordinator.api.context import Preparer, Service
from fedfit_coordinator.api.limits import SlowBodyLimit, Turnstile
from fedfit_coordinator.api.monitoring import Tracing
from fedfit_coordinator.background import Scorer, Sweeper
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.tokens import hash_token
from fedfit_core.support.tokens import proof_of

MAX_JSON_BYTES = 4 * 2**20

# Tried in this order, so the busiest come first.
_ROUTERS = (*device_routes.ROUTERS, *admin_routes.ROUTERS, *monitoring.ROUTERS)

_FOLDER = files("fedfit_coordinator") / "dashboard"

_OWN_ONLY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_POLICIES = {
    "index.html": f"{_OWN_ONLY}; img-src 'self'; require-trusted-types-for 'script'",
    "docs.html": f"{_OWN_ONLY}; img-src 'self' data:",
}

# Without this a browser could mix two releases' scripts after an upgrade.
_ALWAYS_ASK = {"Cache-Control": "no-cache"}


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Around FastAPI's own layers, which answer some requests themselves."""
        stack = problems.TooLargeAsProblem(super().build_middleware_stack())
        return Turnstile(Tracing(stack, self.state.service.metrics))

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            openapi.complete(super().openapi())
        return super().openapi()


def create_app(
    coordinator: Coordinator,
    admin_token: str,
    public_url: str | None,
    prepare: Preparer = lambda request: (request, None),
) -> FastAPI:
    metrics = Metrics(coordinator.inspection)
    sweeper = Sweeper(coordinator, metrics)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await asyncio.to_thread(coordinator.closing.allow_for_outage)
        sweeping, scorer = asyncio.create_task(sweeper.run()), Scorer(coordinator.validating)
        scorer.start()
        yield
        sweeper.stop()
        await asyncio.gather(sweeping, asyncio.to_thread(scorer.stop))

    app = _App(
        title="fedfit coordinator",
        description=openapi.DESCRIPTION,
        version=version("fedfit"),
        lifespan=lifespan,
        max_body_size=MAX_JSON_BYTES,
        generate_unique_id_function=lambda route: route.name,
        # Relative to the document, so that it holds below any proxy's path.
        servers=[{"url": "."}],
        # FastAPI's own pages load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    bodies, token_hash = BodyBuffers(coordinator.pieces), hash_token(admin_token)
    prove = cache(partial(proof_of, admin_token=admin_token))
    app.state.service = Service(
        coordinator, sweeper, metrics, token_hash, prove, public_url, bodies, prepare
    )
    problems.install_handlers(app)
    app.add_middleware(SlowBodyLimit)
    for router in _ROUTERS:
        app.include_router(router)
    _install_pages(app)
    return app


class _Assets(StaticFiles):
    # By our own table: Windows' registry can call a script plain text, which then does not run.
    _TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}  # noqa: RUF012

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        media_type = self._TYPES.get(path.rpartition(".")[2], "text/plain")
        response.headers.update(_ALWAYS_ASK | {"Content-Type": f"{media_type}; charset=utf-8"})
        return response


def _install_pages(app: FastAPI) -> None:
    """They hold no data, and load nothing from elsewhere."""
    for path, name in (("/", "index.html"), ("/docs", "docs.html")):

        async def page(_: Request, name: str = name) -> Response:
            headers = {"Content-Security-Policy": _POLICIES[name], "Referrer-Policy": "no-referrer"}
            return FileResponse(str(_FOLDER / name), headers=_ALWAYS_ASK | headers)

        app.add_route(path, page, include_in_schema=False)
    app.mount("/assets", _Assets(directory=str(_FOLDER / "assets")))
    app.mount("/swagger", _Assets(packages=[("fastapi_offline", "static")]))
