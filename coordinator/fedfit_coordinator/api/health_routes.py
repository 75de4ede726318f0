"""Routes for load balancers and monitoring."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from fedfit_coordinator.api import guards
from fedfit_coordinator.api.context import Running
from fedfit_core.support.errors import Refusal, RefusedError

public = APIRouter(tags=["health"])
router = guards.guarded_router(guards.admin, "", "health")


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
