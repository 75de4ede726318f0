"""What the routes share: the running coordinator, and who is calling."""

import hmac
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from fedfit_coordinator.api.sweeper import Sweeper
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.devices import Device
from fedfit_coordinator.tokens import hash_token
from fedfit_core.errors import Refusal, RefusedError


@dataclass(frozen=True)
class Service:
    coordinator: Coordinator
    sweeper: Sweeper
    admin_token_hash: str
    public_url: str | None


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _token(
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> str:
    if bearer is None:
        raise RefusedError(Refusal.UNAUTHORISED, "send a token as 'Authorization: Bearer TOKEN'")
    return bearer.credentials


Running = Annotated[Service, Depends(_service)]
_Token = Annotated[str, Depends(_token)]


async def require_admin(service: Running, token: _Token) -> None:
    if not hmac.compare_digest(hash_token(token), service.admin_token_hash):
        raise RefusedError(Refusal.UNAUTHORISED, "that is not this coordinator's admin token")


def _federation_to_join(service: Running, token: _Token) -> int:
    return service.coordinator.registry.federation_for(token)


def _device(service: Running, token: _Token) -> Device:
    return service.coordinator.registry.device_for(token)


FederationToJoin = Annotated[int, Depends(_federation_to_join)]
Caller = Annotated[Device, Depends(_device)]
