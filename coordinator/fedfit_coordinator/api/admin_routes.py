"""Routes for admins."""

from fastapi import APIRouter, Depends, Request

from fedfit_coordinator.api.context import Running, require_admin
from fedfit_core.admin import CreatedFederation, FederationList, FederationStatus
from fedfit_core.federation import NewFederation

router = APIRouter(prefix="/v1/federations", tags=["admin"], dependencies=[Depends(require_admin)])


@router.post("", status_code=201)
def create_federation(service: Running, request: Request, body: NewFederation) -> CreatedFederation:
    """Create a federation. This is the only response that shows its join token."""
    administration = service.coordinator.administration
    join_token = administration.create(body)
    return CreatedFederation(
        **administration.status(body.name).model_dump(),
        join_token=join_token,
        url=(service.public_url or str(request.base_url)).rstrip("/"),
    )


@router.get("")
def list_federations(service: Running) -> FederationList:
    return FederationList(federations=service.coordinator.administration.summaries())


@router.get("/{name}")
def read_federation(service: Running, name: str) -> FederationStatus:
    return service.coordinator.administration.status(name)
