"""The FastAPI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp

from fedfit_coordinator.admin.metrics import Metrics
from fedfit_coordinator.api import (
    device_routes,
    federation_routes,
    fleet_routes,
    group_routes,
    health_routes,
    openapi,
    piece_routes,
    problems,
    token_routes,
    version_routes,
)
from fedfit_coordinator.api.bodies import BodyBuffers
from fedfit_coordinator.api.context import Service
from fedfit_coordinator.api.limits import SlowBodyLimit, Turnstile
from fedfit_coordinator.api.pages import install_pages
from fedfit_coordinator.api.tracing import Tracing
from fedfit_coordinator.background.scorer import Scorer
from fedfit_coordinator.background.sweeper import Sweeper
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.fleet.tokens import hash_token

MAX_JSON_BYTES = 4 * 2**20

# Tried in this order, so the busiest come first.
_ROUTERS = (
    device_routes.router,
    device_routes.joining,
    group_routes.router,
    piece_routes.of_devices,
    piece_routes.of_admins,
    federation_routes.router,
    fleet_routes.router,
    version_routes.router,
    token_routes.router,
    health_routes.public,
    health_routes.router,
)


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Around FastAPI's own layers, which answer some requests themselves."""
        stack = problems.TooLargeAsProblem(super().build_middleware_stack())
        return Turnstile(Tracing(stack, self.state.service.metrics))

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            openapi.complete(super().openapi())
        return super().openapi()


def create_app(coordinator: Coordinator, admin_token: str, public_url: str | None) -> FastAPI:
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
    app.state.service = Service(coordinator, sweeper, metrics, token_hash, public_url, bodies)
    problems.install_handlers(app)
    app.add_middleware(SlowBodyLimit)
    for router in _ROUTERS:
        app.include_router(router)
    install_pages(app)
    return app
