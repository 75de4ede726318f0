"""Routes with which admins see and remove a federation's devices."""

from typing import Annotated

from fastapi import Depends

from fedfit_coordinator.api import guards
from fedfit_coordinator.api.context import Id, Name, Paging, Running, Text
from fedfit_coordinator.api.guards import By
from fedfit_coordinator.store.device_listings import DeviceFilter
from fedfit_core.messages.admin import ChannelUse, DeviceOrder, DeviceStatus, Holding, Page
from fedfit_core.options import DeviceState

router = guards.guarded_router(guards.admin, "/v1/federations/{name}", "fleet")


async def _wanted(
    search: Text = None,
    state: DeviceState | None = None,
    sort: DeviceOrder | None = None,
    descending: bool = False,
) -> DeviceFilter:
    return DeviceFilter(search, state, sort, descending)


Wanted = Annotated[DeviceFilter, Depends(_wanted)]


@router.get("/devices")
def list_devices(service: Running, name: Name, window: Paging, only: Wanted) -> Page[DeviceStatus]:
    """`search` is a part of a device's name. Without `sort`, in the order of enrolment."""
    return service.coordinator.inspection.devices(name, only, window)


@router.get("/devices/{device_id}")
def read_device(service: Running, name: Name, device_id: Id) -> DeviceStatus:
    return service.coordinator.inspection.device(name, device_id)


@router.delete("/devices/{device_id}/token")
def revoke_device(service: Running, by: By, name: Name, device_id: Id) -> DeviceStatus:
    """Its part in the round under way is dropped. Its rows stay."""
    return service.coordinator.access.revoke_device(by, name, device_id)


@router.delete("/devices/{device_id}", status_code=204)
def erase_device(service: Running, by: By, name: Name, device_id: Id) -> None:
    """Delete its profile, tasks and updates. What it taught published versions stays in them."""
    service.coordinator.access.erase_device(by, name, device_id)


@router.get("/channels")
def read_channel_use(service: Running, name: Name) -> ChannelUse:
    """How often each channel has been trained."""
    return service.coordinator.inspection.channel_use(name)


@router.get("/holdings")
def list_holdings(service: Running, name: Name, window: Paging, only: Wanted) -> Page[Holding]:
    """The channels that each device holds."""
    return service.coordinator.inspection.holdings(name, only, window)
