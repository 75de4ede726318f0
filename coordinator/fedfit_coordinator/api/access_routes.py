"""Routes with which admins decide who may call."""

from typing import Annotated

from fastapi import Path, Query

from fedfit_coordinator.api import guards
from fedfit_coordinator.api.admin_routes import Name
from fedfit_coordinator.api.context import Running
from fedfit_core.admin import (
    CreatedToken,
    DeviceList,
    DeviceStatus,
    NewToken,
    TokenList,
    TokenStatus,
)

router = guards.guarded_router(guards.admin, "/v1", "access")

Id = Annotated[int, Path(ge=1, lt=2**63)]
After = Annotated[int, Query(ge=0, lt=2**63, description="The last id of the page before")]
Limit = Annotated[int, Query(ge=1, le=1000)]


@router.post("/tokens", status_code=201)
def create_token(service: Running, body: NewToken) -> CreatedToken:
    """This is the only response that shows the token."""
    return service.coordinator.access.create_token(body)


@router.get("/tokens")
def list_tokens(service: Running, after: After = 0, limit: Limit = 100) -> TokenList:
    return TokenList(tokens=service.coordinator.access.tokens(after, limit))


@router.delete("/tokens/{token_id}")
def revoke_token(service: Running, token_id: Id) -> TokenStatus:
    """Devices that have joined with a join token stay."""
    return service.coordinator.access.revoke_token(token_id)


@router.get("/federations/{name}/devices")
def list_devices(service: Running, name: Name, after: After = 0, limit: Limit = 100) -> DeviceList:
    return DeviceList(devices=service.coordinator.access.devices(name, after, limit))


@router.delete("/federations/{name}/devices/{device_id}/token")
def revoke_device(service: Running, name: Name, device_id: Id) -> DeviceStatus:
    """Its work under way is given up. Its earlier updates stay in the model."""
    return service.coordinator.access.revoke_device(name, device_id)
