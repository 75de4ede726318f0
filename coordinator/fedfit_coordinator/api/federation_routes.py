"""Routes for a federation's life."""

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from fedfit_coordinator.api import guards
from fedfit_coordinator.api.bodies import BINARY_BODY, Earlier
from fedfit_coordinator.api.context import Name, Number, Paging, PublicUrl, Running, Service
from fedfit_coordinator.api.guards import By
from fedfit_coordinator.store.audit import Actor
from fedfit_core.class_changes import ClassChange
from fedfit_core.creation import NewFederation, Start, decode_creation
from fedfit_core.formats import wire
from fedfit_core.messages.admin import (
    ChangedClasses,
    CreatedFederation,
    Extension,
    FederationStatus,
    FederationSummary,
    Page,
    RoundStatus,
    TaskState,
    TaskStatus,
)
from fedfit_core.options import PolicyChange

router = guards.guarded_router(guards.admin, "/v1/federations", "federations")


@router.post("", status_code=201)
def create_federation(
    service: Running, by: By, url: PublicUrl, body: NewFederation
) -> CreatedFederation:
    """This is the only response that shows its join token."""
    return _create(service, by, url, body, None)


@router.post(
    "/with-weights", status_code=201, max_body_size=wire.MAX_BYTES, openapi_extra=BINARY_BODY
)
async def create_federation_with_weights(
    service: Running, by: By, url: PublicUrl, request: Request, pieces: Earlier = None
) -> CreatedFederation:
    """The same, from a payload that holds the request and the weights to start from."""
    async with service.bodies.of(request, wire.MAX_BYTES, "a model", pieces) as body:
        return await run_in_threadpool(
            lambda: _create(service, by, url, *decode_creation(body.read()))
        )


@router.get("")
def list_federations(service: Running, window: Paging) -> Page[FederationSummary]:
    return service.coordinator.inspection.federations(window)


@router.get("/{name}")
def read_federation(service: Running, name: Name) -> FederationStatus:
    return service.coordinator.inspection.status(name)


@router.patch("/{name}")
def change_federation(service: Running, by: By, name: Name, body: PolicyChange) -> FederationStatus:
    """A new deadline applies from the next round. `rounds` at those completed ends it now."""
    service.coordinator.administration.change(by, name, body)
    return service.coordinator.inspection.status(name)


@router.delete("/{name}", status_code=204)
def delete_federation(service: Running, by: By, name: Name) -> None:
    """With its versions, devices and tokens. Its entries in the audit log stay."""
    service.coordinator.administration.delete(by, name)


@router.post("/{name}/pause")
def pause_federation(service: Running, by: By, name: Name) -> FederationStatus:
    """It gives out no more work. Work under way still counts, and models are still served."""
    service.coordinator.administration.set_paused(by, name, paused=True)
    return service.coordinator.inspection.status(name)


@router.post("/{name}/resume")
def resume_federation(service: Running, by: By, name: Name) -> FederationStatus:
    service.coordinator.administration.set_paused(by, name, paused=False)
    return service.coordinator.inspection.status(name)


@router.post("/{name}/extend")
def extend_federation(service: Running, by: By, name: Name, body: Extension) -> FederationStatus:
    """Add rounds, even after it has finished."""
    service.coordinator.administration.extend(by, name, body.rounds)
    return service.coordinator.inspection.status(name)


@router.post("/{name}/classes")
def change_classes(service: Running, by: By, name: Name, body: ClassChange) -> ChangedClasses:
    """Add, rename or remove classes. It publishes a version at once."""
    return service.coordinator.classes.change(by, name, body)


@router.get("/{name}/rounds")
def list_rounds(service: Running, name: Name, window: Paging) -> Page[RoundStatus]:
    """The newest first."""
    return service.coordinator.inspection.rounds(name, window)


@router.get("/{name}/rounds/{number}/tasks")
def list_tasks(
    service: Running, name: Name, number: Number, window: Paging, state: TaskState | None = None
) -> Page[TaskStatus]:
    """The work given out in a round: accepted, refused with the reason, or still missing."""
    return service.coordinator.inspection.tasks(name, number, state, window)


def _create(
    service: Service, by: Actor, url: str, body: NewFederation, start: Start | None
) -> CreatedFederation:
    join_token = service.coordinator.administration.create(by, body, start)
    return CreatedFederation(
        **service.coordinator.inspection.status(body.name).model_dump(),
        join_token=join_token,
        url=url,
    )
