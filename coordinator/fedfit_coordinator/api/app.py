"""The FastAPI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI

from fedfit_coordinator.api import access_routes, admin_routes, device_routes, problems
from fedfit_coordinator.api.context import Service
from fedfit_coordinator.api.patience import SlowBodyLimit
from fedfit_coordinator.api.sweeper import Sweeper
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.tokens import hash_token

MAX_JSON_BYTES = 4 * 2**20


def create_app(coordinator: Coordinator, admin_token: str, public_url: str | None) -> FastAPI:
    sweeper = Sweeper(coordinator)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await asyncio.to_thread(coordinator.closing.allow_for_outage)
        sweeping = asyncio.create_task(sweeper.run())
        yield
        sweeper.stop()
        await sweeping

    app = FastAPI(
        title="fedfit coordinator",
        version=version("fedfit"),
        lifespan=lifespan,
        max_body_size=MAX_JSON_BYTES,
        # FastAPI's own pages load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = Service(coordinator, sweeper, hash_token(admin_token), public_url)
    problems.install_handlers(app)
    app.add_middleware(SlowBodyLimit)
    for router in (
        admin_routes.router,
        access_routes.router,
        device_routes.joining,
        device_routes.router,
    ):
        app.include_router(router)

    @app.get("/healthz", tags=["health"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app
