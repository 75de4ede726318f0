"""Routes for devices. The token says which device calls, so no path names one."""

import time
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from fedfit_coordinator.api.bodies import CEILING_BYTES, BinaryResponse, read_body
from fedfit_coordinator.api.context import Caller, FederationToJoin, Running
from fedfit_coordinator.api.sweeper import TICK_SECONDS, wait_for_event
from fedfit_core.protocol import (
    LONGEST_WAIT_SECONDS,
    CheckIn,
    Enrolment,
    EnrolmentRequest,
    Progress,
    TaskReply,
    TaskRequest,
)

router = APIRouter(prefix="/v1/device", tags=["device"])

TaskId = Annotated[int, Path(ge=0, lt=2**63)]


@router.post("/enrolment")
def enrol(service: Running, federation_id: FederationToJoin, body: EnrolmentRequest) -> Enrolment:
    """Trade a join token for a device token."""
    return service.coordinator.registry.enrol(federation_id, body)


@router.post("/check-in")
async def check_in(service: Running, device: Caller, body: CheckIn) -> Progress:
    """Report the device's profile, and whether it is about to train."""
    progress = await run_in_threadpool(service.coordinator.leasing.check_in, device, body)
    service.sweeper.nudge()
    return progress


@router.get("/progress")
async def read_progress(
    service: Running,
    device: Caller,
    after: Annotated[int, Query(description="Wait for a version above this one")] = -1,
    wait: Annotated[float, Query(ge=0, le=LONGEST_WAIT_SECONDS, description="In seconds")] = 0,
) -> Progress:
    """A long poll. It changes nothing, so a device may abandon it."""
    until = time.monotonic() + wait
    while True:
        published = service.sweeper.published
        progress = await run_in_threadpool(service.coordinator.leasing.progress, device)
        left = until - time.monotonic()
        if progress.version > after or left <= 0 or service.sweeper.stopping:
            return progress
        await wait_for_event(published, min(left, TICK_SECONDS))


@router.post("/tasks")
def request_task(service: Running, device: Caller, body: TaskRequest) -> TaskReply:
    """Take a lease on the open round, or learn why there is none."""
    return service.coordinator.leasing.request_task(device, body.rung)


@router.get("/tasks/{task_id}/model", response_class=BinaryResponse)
def download_task_model(service: Running, device: Caller, task_id: TaskId) -> Response:
    return BinaryResponse(service.coordinator.downloads.for_task(device, task_id))


@router.put("/tasks/{task_id}/update", status_code=204, max_body_size=CEILING_BYTES)
async def upload_update(
    service: Running, device: Caller, task_id: TaskId, request: Request
) -> None:
    """Store an update. Sending the same bytes again is harmless."""
    uploads = service.coordinator.uploads
    limit = await run_in_threadpool(uploads.size_limit, device)
    body = await read_body(request, limit, "an update to this model")
    try:
        await run_in_threadpool(uploads.accept, device, task_id, body)
    finally:
        # A refusal too can be the last thing that the round waited for.
        service.sweeper.nudge()


@router.get("/model", response_class=BinaryResponse)
def download_model(service: Running, device: Caller, rung: Annotated[int, Query(ge=0)]) -> Response:
    """The latest version at the largest trained size, from this rung down."""
    return BinaryResponse(service.coordinator.downloads.for_serving(device, rung))
