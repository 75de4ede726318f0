"""Routes for devices. The token says which device calls, so no path names one."""

from functools import partial
from typing import IO, Annotated

from fastapi import Path, Query, Request, Response
from fastapi.responses import JSONResponse

from fedfit_coordinator.api import guards
from fedfit_coordinator.api.bodies import (
    BINARY_BODY,
    FILE_REPLY,
    BinaryResponse,
    file_response,
)
from fedfit_coordinator.api.context import Running, Service
from fedfit_coordinator.api.guards import Caller, JoinTokenId, guarded_router
from fedfit_coordinator.rounds.uploads import RoundSealedError
from fedfit_coordinator.store.devices import Device
from fedfit_core.formats import wire
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import (
    LONGEST_WAIT_SECONDS,
    CheckIn,
    Enrolment,
    EnrolmentRequest,
    ModelReport,
    NewRun,
    Progress,
    Receipt,
    RunReply,
    TaskReply,
    TaskRequest,
)
from fedfit_core.support.errors import Refusal, RefusedError

joining = guarded_router(guards.joiner, "/v1/device", "device")
starting = guarded_router(guards.starting_device, "/v1/device", "device")
router = guarded_router(guards.device, "/v1/device", "device")

TaskId = Annotated[int, Path(ge=0, lt=2**63)]

_SMALL_BYTES = 64 * 2**10


@joining.post("/enrolment", max_body_size=_SMALL_BYTES)
async def enrol(service: Running, token_id: JoinTokenId, body: EnrolmentRequest) -> Enrolment:
    """Trade a join token for a device token."""
    return await service.for_whole_fleet(service.coordinator.registry.enrol, token_id, body)


@starting.post("/runs", max_body_size=_SMALL_BYTES)
async def start_run(service: Running, device: Caller, body: NewRun) -> RunReply:
    """Begin a run. A device that turns out to be a copy of another gets an enrolment of its own."""
    return await service.for_whole_fleet(service.coordinator.registry.start_run, device, body)


@router.get("/federation")
async def read_spec(service: Running, device: Caller) -> FederationSpec:
    """The federation as it is now, for a device whose `roster_id` is out of date."""
    return await service.for_whole_fleet(service.coordinator.registry.spec_for, device)


@router.post("/check-in", max_body_size=_SMALL_BYTES)
async def check_in(service: Running, device: Caller, body: CheckIn) -> Progress:
    """Report the device's profile, and whether it is about to train."""
    progress = await service.for_whole_fleet(service.coordinator.leasing.check_in, device, body)
    service.sweeper.nudge()
    return progress


@router.get("/progress")
async def read_progress(
    service: Running,
    device: Caller,
    after: Annotated[int, Query(description="Wait for a version above this one")] = -1,
    wait: Annotated[float, Query(ge=0, le=LONGEST_WAIT_SECONDS, description="In seconds")] = 0,
) -> Progress:
    """A long poll, which also ends when a rest does. A device may abandon it."""
    read, federation_id = service.coordinator.leasing.progress, device.federation_id
    with service.sweeper.watching(federation_id):
        progress = await service.for_whole_fleet(read, federation_id)
        if progress.version > after or not wait:
            return progress
        later = await service.sweeper.await_version(
            federation_id, after, wait, or_until_active=progress.is_idle
        )
    return later or await service.for_whole_fleet(read, federation_id)


@router.post("/tasks", max_body_size=_SMALL_BYTES)
async def request_task(service: Running, device: Caller, body: TaskRequest) -> TaskReply:
    """Take a lease on the open round, or learn why there is none."""
    request = partial(service.coordinator.leasing.request_task, device, **dict(body))
    return await service.for_whole_fleet(request)


@router.get("/tasks/{task_id}/model", response_class=BinaryResponse)
async def download_task_model(service: Running, device: Caller, task_id: TaskId) -> Response:
    downloads = service.coordinator.downloads
    return BinaryResponse(await service.for_device(downloads.for_task, device, task_id))


@router.put(
    "/tasks/{task_id}/update",
    status_code=204,
    max_body_size=wire.MAX_BYTES,
    openapi_extra=BINARY_BODY,
    responses={200: {"model": Receipt, "description": "If a receipt was asked for"}},
)
async def upload_update(
    service: Running, device: Caller, task_id: TaskId, request: Request, receipt: bool = False
) -> Response:
    """Store an update. Sending the same bytes again is harmless."""
    uploads = service.coordinator.uploads
    limit = await service.for_device(uploads.size_limit, device, task_id)
    try:
        async with service.bodies.of(request, limit, "an update of this size") as body:
            try:
                digest = await _accept(service, device, task_id, body)
            except RoundSealedError as sealed:
                # The next round is moments away, and the device need not send everything again.
                await service.sweeper.await_version(
                    device.federation_id, sealed.version, LONGEST_WAIT_SECONDS
                )
                digest = await _accept(service, device, task_id, body)
    except RefusedError as error:
        if error.code == Refusal.TOO_LARGE:
            await service.for_device(uploads.note_refusal, task_id, error.detail)
        raise
    if receipt:
        return JSONResponse(Receipt(digest=digest).model_dump())
    return Response(status_code=204)


@router.get("/model", **FILE_REPLY)
async def download_model(
    service: Running, device: Caller, request: Request, rung: Annotated[int, Query(ge=0)]
) -> Response:
    """The latest version at the largest trained size, from this rung down."""
    for_serving = service.coordinator.downloads.for_serving
    return file_response(request, await service.for_whole_fleet(for_serving, device, rung))


@router.post("/reports", status_code=204, max_body_size=_SMALL_BYTES)
async def report_model(service: Running, device: Caller, body: ModelReport) -> None:
    """Say how a version did on this device, before and after personalising."""
    await service.for_whole_fleet(service.coordinator.reporting.accept, device, body)


async def _accept(service: Service, device: Device, task_id: int, body: IO[bytes]) -> str:
    """Returns its digest."""

    def accept() -> tuple[bool, str]:
        body.seek(0)
        content = body.read()
        return service.coordinator.uploads.accept(device, task_id, content), wire.digest_of(content)

    # A refusal too can be the last thing that the round waited for.
    may_close = True
    try:
        async with service.update_turns:
            may_close, digest = await service.for_device(accept)
        return digest
    finally:
        if may_close:
            service.sweeper.nudge()
