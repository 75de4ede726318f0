"""Routes for admins: federations, their devices and versions, and tokens."""

import time
from typing import Annotated

from fastapi import Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from fedfit_coordinator.api import guards
from fedfit_coordinator.api.bodies import (
    BINARY_BODY,
    FILE_REPLY,
    Digest,
    Earlier,
    Offset,
    file_response,
    known_tags,
)
from fedfit_coordinator.api.context import (
    Id,
    Name,
    Number,
    Paging,
    PublicUrl,
    Running,
    Service,
    Text,
)
from fedfit_coordinator.api.guards import By
from fedfit_coordinator.store.listings import DeviceFilter
from fedfit_coordinator.store.operations import Actor
from fedfit_core.class_changes import ClassChange
from fedfit_core.creation import NewFederation, Start, decode_creation
from fedfit_core.formats import validation_set, wire
from fedfit_core.messages.admin import (
    AuditEntry,
    ChangedClasses,
    ChannelUse,
    Confusion,
    CreatedFederation,
    CreatedToken,
    DeviceOrder,
    DeviceStatus,
    Extension,
    FederationStatus,
    FederationSummary,
    Holding,
    Identity,
    Page,
    RoundStatus,
    TaskState,
    TaskStatus,
    TokenStatus,
    VersionStatus,
)
from fedfit_core.messages.protocol import LARGEST_PIECE_BYTES, StoredPieces
from fedfit_core.options import DeviceState, ModelRequest, NetworkChoice, NewToken, PolicyChange
from fedfit_core.support.records import validating

federations = guards.guarded_router(guards.admin, "/v1/federations", "federations")
large_bodies = guards.guarded_router(guards.admin, "/v1", "federations")
fleet = guards.guarded_router(guards.admin, "/v1/federations/{name}", "fleet")
versions = guards.guarded_router(guards.admin, "/v1/federations/{name}", "versions")
access = guards.guarded_router(guards.admin, "/v1", "access")
ROUTERS = (large_bodies, federations, fleet, versions, access)


@federations.post("", status_code=201)
def create_federation(
    service: Running, by: By, url: PublicUrl, body: NewFederation
) -> CreatedFederation:
    """With nothing said about the model, the coordinator fetches and prunes the usual one.

    This is the only response that shows its join token.
    """
    service.coordinator.administration.require_unused(body.name)
    return _create(service, by, url, *service.prepare(body))


@federations.post(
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


@federations.post("/{name}/upgrade")
def upgrade_federation(
    service: Running, by: By, name: Name, body: NetworkChoice
) -> FederationStatus:
    """To the usual network. The old one serves until that knows every class and is no worse."""
    classes, given = (
        service.coordinator.upgrades.check(name).classes,
        body.model_dump(exclude_unset=True),
    )
    with validating(f"cannot upgrade {name!r}"):
        request = NewFederation(name=name, classes=classes, method="head", **given)
    return _upgrade(service, by, name, *service.prepare(request))


@federations.post(
    "/{name}/upgrade/with-weights", max_body_size=wire.MAX_BYTES, openapi_extra=BINARY_BODY
)
async def upgrade_federation_with_weights(
    service: Running, by: By, name: Name, request: Request, pieces: Earlier = None
) -> FederationStatus:
    """The same, from a payload like that which creates a federation."""
    async with service.bodies.of(request, wire.MAX_BYTES, "a model", pieces) as body:
        return await run_in_threadpool(
            lambda: _upgrade(service, by, name, *decode_creation(body.read()))
        )


@federations.post("/{name}/upgrade/finish")
def finish_upgrade(service: Running, by: By, name: Name) -> FederationStatus:
    """Let the network on trial serve now, as when some devices will never come back."""
    service.coordinator.upgrades.finish(by, name)
    return service.coordinator.inspection.status(name)


@large_bodies.put("/pieces/{digest}", max_body_size=LARGEST_PIECE_BYTES, openapi_extra=BINARY_BODY)
async def upload_piece(
    service: Running, request: Request, digest: Digest, offset: Offset = 0
) -> StoredPieces:
    """Of a federation's weights or of a validation set. An empty piece asks where to go on."""
    return await service.store_piece(request, digest, offset, wire.MAX_BYTES)


@federations.get("")
def list_federations(service: Running, window: Paging) -> Page[FederationSummary]:
    return service.coordinator.inspection.federations(window)


@federations.get("/{name}")
def read_federation(service: Running, name: Name) -> FederationStatus:
    return service.coordinator.inspection.status(name)


@federations.patch("/{name}")
def change_federation(service: Running, by: By, name: Name, body: PolicyChange) -> FederationStatus:
    """A new deadline applies from the next round. `rounds` at those completed ends it now."""
    service.coordinator.administration.change(by, name, body)
    return service.coordinator.inspection.status(name)


@federations.delete("/{name}", status_code=204)
def delete_federation(service: Running, by: By, name: Name) -> None:
    """With its versions, devices and tokens. Its entries in the audit log stay."""
    service.coordinator.administration.delete(by, name)


@federations.post("/{name}/pause")
def pause_federation(service: Running, by: By, name: Name) -> FederationStatus:
    """It gives out no more work. Work under way still counts, and models are still served."""
    service.coordinator.administration.set_paused(by, name, paused=True)
    return service.coordinator.inspection.status(name)


@federations.post("/{name}/resume")
def resume_federation(service: Running, by: By, name: Name) -> FederationStatus:
    service.coordinator.administration.set_paused(by, name, paused=False)
    return service.coordinator.inspection.status(name)


@federations.post("/{name}/extend")
def extend_federation(service: Running, by: By, name: Name, body: Extension) -> FederationStatus:
    """Add rounds, even after it has finished."""
    service.coordinator.administration.extend(by, name, body.rounds)
    return service.coordinator.inspection.status(name)


@federations.post("/{name}/classes")
def change_classes(service: Running, by: By, name: Name, body: ClassChange) -> ChangedClasses:
    """Add, rename or remove classes. It publishes a version at once."""
    return service.coordinator.administration.change_classes(by, name, body)


@federations.get("/{name}/rounds")
def list_rounds(service: Running, name: Name, window: Paging) -> Page[RoundStatus]:
    """The newest first."""
    return service.coordinator.listings.rounds(name, window)


@federations.get("/{name}/rounds/{number}/tasks")
def list_tasks(
    service: Running, name: Name, number: Number, window: Paging, state: TaskState | None = None
) -> Page[TaskStatus]:
    """The work given out in a round: accepted, refused with the reason, or still missing."""
    return service.coordinator.listings.tasks(name, number, state, window)


def _create(
    service: Service, by: Actor, url: str, body: NewFederation, start: Start | None
) -> CreatedFederation:
    join_token = service.coordinator.administration.create(by, body, start)
    return CreatedFederation(
        **service.coordinator.inspection.status(body.name).model_dump(),
        join_token=join_token,
        url=url,
    )


def _upgrade(
    service: Service, by: Actor, name: str, body: NewFederation, start: Start | None
) -> FederationStatus:
    service.coordinator.upgrades.begin(by, name, body, start)
    return service.coordinator.inspection.status(name)


async def _wanted_devices(
    search: Text = None,
    state: DeviceState | None = None,
    sort: DeviceOrder | None = None,
    descending: bool = False,
) -> DeviceFilter:
    return DeviceFilter(search, state, sort, descending)


WantedDevices = Annotated[DeviceFilter, Depends(_wanted_devices)]


@fleet.get("/devices")
def list_devices(
    service: Running, name: Name, window: Paging, only: WantedDevices
) -> Page[DeviceStatus]:
    """`search` is a part of a device's name. Without `sort`, in the order of enrolment."""
    return service.coordinator.listings.devices(name, only, window)


@fleet.get("/devices/{device_id}")
def read_device(service: Running, name: Name, device_id: Id) -> DeviceStatus:
    return service.coordinator.listings.device(name, device_id)


@fleet.delete("/devices/{device_id}/token")
def revoke_device(
    service: Running, by: By, name: Name, device_id: Id, keep: bool = False
) -> DeviceStatus:
    """With its join token, or it could come back. Its part in the round under way is dropped.

    Its statistics are set aside. With `keep` they go on counting. Asking again can change that.
    """
    return service.coordinator.access.revoke_device(by, name, device_id, keep=keep)


@fleet.delete("/devices/{device_id}", status_code=204)
def erase_device(service: Running, by: By, name: Name, device_id: Id) -> None:
    """Delete its profile, tasks, updates and statistics. What it taught trained weights stays."""
    service.coordinator.access.erase_device(by, name, device_id)


@fleet.get("/channels")
def read_channel_use(service: Running, name: Name) -> ChannelUse:
    """How often each channel has been trained."""
    return service.coordinator.listings.channel_use(name)


@fleet.get("/holdings")
def list_holdings(
    service: Running, name: Name, window: Paging, only: WantedDevices
) -> Page[Holding]:
    """The channels that each device holds."""
    return service.coordinator.listings.holdings(name, only, window)


WantedFile = Annotated[ModelRequest, Query()]


@versions.get("/versions")
def list_versions(
    service: Running, name: Name, window: Paging, kept: bool = False
) -> Page[VersionStatus]:
    """The newest first, each with its accuracy at each size. `kept`: only those with weights."""
    return service.coordinator.inspection.versions(name, window, kept=kept)


@versions.get("/versions/{number}")
def read_version(service: Running, name: Name, number: Number) -> VersionStatus:
    return service.coordinator.inspection.version(name, number)


@versions.put("/versions/{number}/pin")
def pin_version(service: Running, by: By, name: Name, number: Number) -> VersionStatus:
    """Keep its weights, however old it gets."""
    service.coordinator.administration.set_pinned(by, name, number, pinned=True)
    return service.coordinator.inspection.version(name, number)


@versions.delete("/versions/{number}/pin")
def unpin_version(service: Running, by: By, name: Name, number: Number) -> VersionStatus:
    """An old version loses its weights at once."""
    service.coordinator.administration.set_pinned(by, name, number, pinned=False)
    return service.coordinator.inspection.version(name, number)


@versions.post("/versions/{number}/rollback", status_code=201)
def roll_back(service: Running, by: By, name: Name, number: Number) -> VersionStatus:
    """Publish its weights as a new version, without momentum, and start the open round again.

    Devices take the new version even where their hold-out prefers the one that they have.
    """
    published = service.coordinator.administration.roll_back(by, name, number)
    return service.coordinator.inspection.version(name, published)


@versions.get("/model.onnx", **FILE_REPLY)
def download_onnx(service: Running, request: Request, name: Name, wanted: WantedFile) -> Response:
    """By default the latest version, at its largest trained size within every limit."""
    for_admin = service.coordinator.downloads.for_admin
    return file_response(request, for_admin(name, wanted, "onnx", known_tags(request)))


@versions.get("/model.safetensors", **FILE_REPLY)
def download_safetensors(
    service: Running, request: Request, name: Name, wanted: WantedFile
) -> Response:
    """The same model, under torch's tensor names."""
    for_admin = service.coordinator.downloads.for_admin
    download = for_admin(name, wanted, "safetensors", known_tags(request))
    return file_response(request, download)


@versions.put("/validation-set", max_body_size=validation_set.MAX_BYTES, openapi_extra=BINARY_BODY)
async def upload_validation_set(
    service: Running, by: By, request: Request, name: Name, pieces: Earlier = None
) -> FederationStatus:
    """Safetensors with `x` (N x the input's shape, in its type) and `y` (class indices).

    Kept and later versions are then scored on it at every size. Earlier scores are dropped.
    """
    coordinator, limit = service.coordinator, validation_set.MAX_BYTES
    async with service.bodies.of(request, limit, "a validation set", pieces) as body:
        await run_in_threadpool(lambda: coordinator.validating.replace_set(by, name, body.read()))
    return await run_in_threadpool(coordinator.inspection.status, name)


@versions.delete("/validation-set")
def remove_validation_set(service: Running, by: By, name: Name) -> FederationStatus:
    service.coordinator.validating.replace_set(by, name, None)
    return service.coordinator.inspection.status(name)


@versions.get("/confusion")
def read_confusion(
    service: Running,
    name: Name,
    version: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
    rung: Annotated[int | None, Query(ge=0)] = None,
) -> Confusion:
    """Accuracy for each class of the validation set, and what its images were taken for.

    By default of the latest version that has been scored, at its most accurate size.
    """
    return service.coordinator.validating.confusion(name, version, rung)


@access.get("/whoami")
async def read_identity(by: By, url: PublicUrl) -> Identity:
    """Whether this token is an admin's, or read-only."""
    return Identity(name=by.name, role=by.role, url=url, time=time.time())


@access.post("/tokens", status_code=201)
def create_token(service: Running, by: By, body: NewToken) -> CreatedToken:
    """This is the only response that shows the token."""
    return service.coordinator.access.create_token(by, body)


@access.get("/tokens")
def list_tokens(service: Running, window: Paging, federation: Text = None) -> Page[TokenStatus]:
    return service.coordinator.listings.tokens(window, federation)


@access.get("/tokens/{token_id}")
def read_token(service: Running, token_id: Id) -> TokenStatus:
    return service.coordinator.listings.token(token_id)


@access.delete("/tokens/{token_id}")
def revoke_token(service: Running, by: By, token_id: Id) -> TokenStatus:
    """Devices that have joined with a join token stay."""
    return service.coordinator.access.revoke_token(by, token_id)


@access.get("/audit")
def read_audit_log(service: Running, window: Paging, federation: Text = None) -> Page[AuditEntry]:
    """Every change that an admin has made, the newest first."""
    return service.coordinator.listings.audit_log(federation, window)
