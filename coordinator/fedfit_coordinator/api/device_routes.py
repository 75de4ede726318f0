"""Routes for devices. The token says which device calls, so no path names one."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import IO, Annotated, Any, Literal

from fastapi import Path, Query, Request, Response
from pydantic import BaseModel, Field

from fedfit_coordinator.api import guards
from fedfit_coordinator.api.bodies import (
    BINARY_BODY,
    FILE_REPLY,
    BinaryResponse,
    Digest,
    Earlier,
    Offset,
    file_response,
    resumed,
)
from fedfit_coordinator.api.context import Running, Service
from fedfit_coordinator.api.guards import Caller, JoinTokenId, guarded_router
from fedfit_coordinator.rounds.tasks import Expected, RoundSealedError
from fedfit_coordinator.store.database import OUTAGES
from fedfit_coordinator.store.records import Device
from fedfit_core.formats import wire
from fedfit_core.messages.batches import BatchList, BatchSync
from fedfit_core.messages.entries import EntryList, EntrySync
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.groups import GroupView, Phase
from fedfit_core.messages.protocol import (
    LARGEST_PIECE_BYTES,
    LONGEST_WAIT_SECONDS,
    CheckIn,
    Enrolment,
    EnrolmentRequest,
    Learner,
    ModelReport,
    NewRun,
    Progress,
    Receipt,
    RunReply,
    StoredPieces,
    TaskReply,
    TaskRequest,
)
from fedfit_core.model.teacher import HASH_PATTERN
from fedfit_core.support.errors import Refusal, RefusedError

joining = guarded_router(guards.joiner, "/v1/device", "device")
router = guarded_router(guards.device, "/v1/device", "device")
# For secure aggregation, after an update that held only public keys.
groups = guarded_router(guards.device, "/v1/device/tasks/{task_id}/group", "device")
ROUTERS = (router, joining, groups)

TaskId = Annotated[int, Path(ge=0, lt=2**63)]
Wait = Annotated[float, Query(ge=0, le=LONGEST_WAIT_SECONDS, description="For something to do")]

_SMALL_BYTES, _SYNC_BYTES = 64 * 2**10, 2**20
_AND_MODEL: dict[str, Any] = {"content": {wire.MEDIA_TYPE: {}}}


@joining.post("/enrolment", max_body_size=_SMALL_BYTES)
async def enrol(service: Running, token_id: JoinTokenId, body: EnrolmentRequest) -> Enrolment:
    """Trade a join token for a device token."""
    return await service.for_whole_fleet(service.coordinator.registry.enrol, token_id, body)


@router.post("/runs", max_body_size=_SMALL_BYTES)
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
    if progress.closing_soon:
        service.sweeper.nudge()
    return progress


@router.post("/batches", max_body_size=_SYNC_BYTES)
async def sync_batches(service: Running, device: Caller, body: BatchSync) -> BatchList:
    """Withdraw batches, and learn which are kept. It answers once a version follows the change."""
    listed = await service.for_device(service.coordinator.batch_lists.sync, device, body)
    if body.withdrawals:
        service.sweeper.nudge()
    return listed


@router.post("/entries")
async def sync_entries(service: Running, device: Caller, body: EntrySync) -> EntryList:
    """Under secure aggregation, learn which of its statistics count, and which may go again."""
    return await service.for_device(service.coordinator.batch_lists.sync_entries, device, body)


@router.get("/progress")
async def read_progress(
    service: Running,
    device: Caller,
    after: Annotated[int, Query(description="Wait for a version above this one")] = -1,
    wait: Annotated[float, Query(ge=0, le=LONGEST_WAIT_SECONDS, description="In seconds")] = 0,
) -> Progress:
    """A long poll, which also ends when a rest does. A device may abandon it."""
    read, federation_id = service.coordinator.leasing.progress, device.federation_id
    waiting = service.sweeper.waiting
    with waiting.watching(federation_id):
        progress = waiting.latest(federation_id)
        # That can be a moment old, so it only decides that there is something to wait for.
        if not (wait and progress and progress.version <= after):
            progress = await service.for_whole_fleet(read, federation_id)
            if progress.version > after or not wait:
                return progress
        later = await waiting.await_version(
            federation_id, after, wait, or_until_active=progress.is_idle
        )
    return later or await service.for_whole_fleet(read, federation_id)


@router.post(
    "/tasks", max_body_size=_SMALL_BYTES, response_model=TaskReply, responses={200: _AND_MODEL}
)
async def request_task(
    service: Running, device: Caller, body: TaskRequest, with_model: bool = False
) -> TaskReply | Response:
    """Take a lease on the open round, or learn why there is none.

    `with_model` gives the answer as one line, and after it the task's model.
    """
    reply, model = await service.for_whole_fleet(_take_task, service, device, body, with_model)
    return BinaryResponse(model, head=reply) if model else reply


@router.get("/tasks/{task_id}/model", **FILE_REPLY)
async def download_task_model(
    service: Running, device: Caller, request: Request, task_id: TaskId
) -> Response:
    downloads = service.coordinator.downloads
    return resumed(request, await service.for_device(downloads.for_task, device, task_id))


class UploadTerms(BaseModel):
    pieces: Earlier = None
    next_rung: int | None = Field(
        default=None, ge=0, description="Ask for a task in the next round, and for its model"
    )
    learners: list[Learner] = Field(default=list(Learner), max_length=16)
    may_rest: bool = False
    wait: float = Field(default=0, ge=0, le=LONGEST_WAIT_SECONDS, description="For that round")


@router.put(
    "/tasks/{task_id}/update",
    response_model=Receipt,
    max_body_size=wire.MAX_BYTES,
    openapi_extra=BINARY_BODY,
    responses={200: _AND_MODEL},
)
async def upload_update(
    service: Running,
    device: Caller,
    task_id: TaskId,
    request: Request,
    terms: Annotated[UploadTerms, Query()],
) -> Receipt | Response:
    """Store an update. Sending the same bytes again is harmless.

    If the receipt has the next task, it is one line, and that task's model follows it.
    """
    expected = await service.for_device(service.coordinator.uploads.expect, device, task_id)
    waiting, version = service.sweeper.waiting, expected.leased_in.base_version
    with waiting.watching(device.federation_id):
        receipt = Receipt(digest=await _receive(service, device, expected, request, terms.pieces))
        began, later, model = time.monotonic(), None, None
        if terms.next_rung is not None:
            later = await waiting.await_version(device.federation_id, version, terms.wait)
            receipt = receipt.model_copy(update={"waited_seconds": time.monotonic() - began})
    if later and later.version > version:
        wanted = TaskRequest(
            rung=terms.next_rung or 0, **terms.model_dump(include={"learners", "may_rest"})
        )
        # The update is stored, so the answer must say so. The next request meets the same fault.
        with suppress(RefusedError, *OUTAGES):
            reply, model = await service.for_whole_fleet(_take_task, service, device, wanted, True)
            receipt = receipt.model_copy(update={"next": reply})
    return BinaryResponse(model, head=receipt) if model else receipt


@router.get("/backbones/{hash}", **FILE_REPLY)
async def download_backbone(
    service: Running,
    device: Caller,
    hash: Annotated[str, Path(pattern=HASH_PATTERN)],
    request: Request,
) -> Response:
    """A model without its head, by the hash that a downloaded model's `backbones` give."""
    find = service.coordinator.downloads.backbone
    return resumed(request, await service.for_whole_fleet(find, device, hash))


@router.get("/model", **FILE_REPLY)
async def download_model(
    service: Running,
    device: Caller,
    request: Request,
    rung: Annotated[int, Query(ge=0)],
) -> Response:
    """The latest version at the largest trained size, from this rung down."""
    for_serving = service.coordinator.downloads.for_serving
    return file_response(request, await service.for_whole_fleet(for_serving, device, rung))


@router.get("/earlier-model", **FILE_REPLY)
async def download_earlier_model(
    service: Running,
    device: Caller,
    request: Request,
    rung: Annotated[int, Query(ge=0)],
) -> Response:
    """While a new network is on trial, the model that still serves, as an ONNX file."""
    find = service.coordinator.downloads.before_upgrade
    return file_response(request, await service.for_whole_fleet(find, device, rung))


@router.post("/reports", status_code=204, max_body_size=_SMALL_BYTES)
async def report_model(service: Running, device: Caller, body: ModelReport) -> None:
    """Say how a version did on this device, before and after personalising."""
    await service.for_whole_fleet(service.coordinator.registry.accept_report, device, body)


@router.put("/pieces/{digest}", max_body_size=LARGEST_PIECE_BYTES, openapi_extra=BINARY_BODY)
async def upload_piece_of_update(
    service: Running, device: Caller, request: Request, digest: Digest, offset: Offset = 0
) -> StoredPieces:
    """An empty piece asks where to go on."""
    limit = await service.for_device(service.coordinator.uploads.largest_bytes, device)
    return await service.store_piece(request, digest, offset, limit)


@groups.get("")
async def read_group(
    service: Running, device: Caller, task_id: TaskId, wait: Wait = 0
) -> GroupView:
    """What the device has to send next, or what became of its update."""
    return await _await_turn(service, device, task_id, wait)


@groups.put("/{phase}", max_body_size=wire.MAX_BYTES, openapi_extra=BINARY_BODY)
async def answer_group(
    service: Running,
    device: Caller,
    request: Request,
    task_id: TaskId,
    phase: Literal["share", "upload", "unmask"],
    wait: Wait = 0,
    pieces: Earlier = None,
) -> GroupView:
    """Encrypted shares, the masked update, or the shares that take the masks off the sum."""
    answer = service.coordinator.groups.answer
    limit = await service.for_device(service.coordinator.uploads.largest_bytes, device)
    async with service.bodies.of(request, limit, "an answer", pieces) as body, service.update_turns:
        await service.for_device(lambda: answer(device, task_id, Phase(phase), body.read()))
    service.sweeper.nudge()
    return await _await_turn(service, device, task_id, wait)


def _take_task(
    service: Service, device: Device, request: TaskRequest, with_model: bool
) -> tuple[TaskReply, bytes | None]:
    coordinator = service.coordinator
    reply = coordinator.leasing.request_task(device, request)
    if reply.task and with_model:
        # Its round may have closed already, which the device learns when it asks for the model.
        with suppress(RefusedError):
            return reply, coordinator.downloads.for_task(device, reply.task.id)
    return reply, None


async def _receive(
    service: Service, device: Device, expected: Expected, request: Request, pieces: str | None
) -> str:
    """Returns the update's digest."""
    subject = "an update of this size"
    try:
        async with service.bodies.of(request, expected.size_limit, subject, pieces) as body:
            try:
                return await _accept(service, device, expected, body)
            except RoundSealedError as sealed:
                # The next round is moments away, and the device need not send everything again.
                await service.sweeper.waiting.await_version(
                    device.federation_id, sealed.version, LONGEST_WAIT_SECONDS
                )
                return await _accept(service, device, expected, body)
    except RefusedError as error:
        if error.code == Refusal.TOO_LARGE:
            note = service.coordinator.uploads.note_refusal
            await service.for_device(note, expected.lease.id, error.detail)
        raise


async def _accept(service: Service, device: Device, expected: Expected, body: IO[bytes]) -> str:
    nudge = partial(asyncio.get_running_loop().call_soon_threadsafe, service.sweeper.nudge)

    def accept() -> str:
        body.seek(0)
        return service.coordinator.uploads.accept_as(device, expected, body.read(), nudge)

    try:
        async with service.update_turns:
            return await service.for_device(accept)
    except RefusedError:
        # A refusal too can be the last thing that the round waited for.
        service.sweeper.nudge()
        raise


async def _await_turn(service: Service, device: Device, task_id: int, seconds: float) -> GroupView:
    until, sweeper = time.monotonic() + seconds, service.sweeper
    with sweeper.waiting.watching(device.federation_id):
        while True:
            view, version, step = await service.for_device(
                service.coordinator.groups.view, device, task_id
            )
            left = until - time.monotonic()
            if view.phase != Phase.WAITING or left <= 0 or sweeper.stopping:
                return view
            await sweeper.waiting.await_version(
                device.federation_id, version, left, group_step=step
            )
