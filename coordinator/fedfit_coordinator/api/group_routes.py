"""Routes for secure aggregation, which follow an update that held only public keys."""

import time
from typing import Annotated, Literal

from fastapi import Query, Request

from fedfit_coordinator.api import guards
from fedfit_coordinator.api.bodies import BINARY_BODY, Earlier
from fedfit_coordinator.api.context import Running, Service
from fedfit_coordinator.api.device_routes import TaskId
from fedfit_coordinator.api.guards import Caller
from fedfit_coordinator.store.records import Device
from fedfit_core.formats import wire
from fedfit_core.messages.groups import GroupView, Phase
from fedfit_core.messages.protocol import LONGEST_WAIT_SECONDS

router = guards.guarded_router(guards.device, "/v1/device/tasks/{task_id}/group", "device")

Wait = Annotated[float, Query(ge=0, le=LONGEST_WAIT_SECONDS, description="For something to do")]


@router.get("")
async def read_group(
    service: Running, device: Caller, task_id: TaskId, wait: Wait = 0
) -> GroupView:
    """What the device has to send next, or what became of its update."""
    return await _await_turn(service, device, task_id, wait)


@router.put("/{phase}", max_body_size=wire.MAX_BYTES, openapi_extra=BINARY_BODY)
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
    groups = service.coordinator.groups
    limit = await service.for_device(service.coordinator.uploads.largest_bytes, device)
    async with service.bodies.of(request, limit, "an answer", pieces) as body, service.update_turns:
        await service.for_device(lambda: groups.answer(device, task_id, Phase(phase), body.read()))
    service.sweeper.nudge()
    return await _await_turn(service, device, task_id, wait)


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
