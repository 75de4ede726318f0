"""Routes for a federation's versions: their accuracy, pins, rollbacks and files."""

from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from fedfit_coordinator.api import guards
from fedfit_coordinator.api.bodies import (
    BINARY_BODY,
    FILE_REPLY,
    Earlier,
    Held,
    file_response,
    known_tags,
)
from fedfit_coordinator.api.context import Name, Number, Paging, Running
from fedfit_coordinator.api.guards import By
from fedfit_core.formats import validation_set
from fedfit_core.messages.admin import Confusion, FederationStatus, Page, VersionStatus
from fedfit_core.options import ModelRequest

router = guards.guarded_router(guards.admin, "/v1/federations/{name}", "versions")


class _FileRequest(ModelRequest):
    have: Held = None


Wanted = Annotated[_FileRequest, Query()]


@router.get("/versions")
def list_versions(
    service: Running, name: Name, window: Paging, kept: bool = False
) -> Page[VersionStatus]:
    """The newest first, each with its accuracy at each size. `kept`: only those with weights."""
    return service.coordinator.inspection.versions(name, window, kept=kept)


@router.get("/versions/{number}")
def read_version(service: Running, name: Name, number: Number) -> VersionStatus:
    return service.coordinator.inspection.version(name, number)


@router.put("/versions/{number}/pin")
def pin_version(service: Running, by: By, name: Name, number: Number) -> VersionStatus:
    """Keep its weights, however old it gets."""
    service.coordinator.versioning.set_pinned(by, name, number, pinned=True)
    return service.coordinator.inspection.version(name, number)


@router.delete("/versions/{number}/pin")
def unpin_version(service: Running, by: By, name: Name, number: Number) -> VersionStatus:
    """An old version loses its weights at once."""
    service.coordinator.versioning.set_pinned(by, name, number, pinned=False)
    return service.coordinator.inspection.version(name, number)


@router.post("/versions/{number}/rollback", status_code=201)
def roll_back(service: Running, by: By, name: Name, number: Number) -> VersionStatus:
    """Publish its weights as a new version, without momentum, and start the open round again.

    Devices take the new version even where their hold-out prefers the one that they have.
    """
    published = service.coordinator.versioning.roll_back(by, name, number)
    return service.coordinator.inspection.version(name, published)


@router.get("/model.onnx", **FILE_REPLY)
def download_onnx(service: Running, request: Request, name: Name, wanted: Wanted) -> Response:
    """By default the latest version, at its largest trained size within every limit."""
    for_admin = service.coordinator.downloads.for_admin
    return file_response(request, for_admin(name, wanted, "onnx", known_tags(request)), wanted.have)


@router.get("/model.safetensors", **FILE_REPLY)
def download_safetensors(
    service: Running, request: Request, name: Name, wanted: Wanted
) -> Response:
    """The same model, under torch's tensor names."""
    for_admin = service.coordinator.downloads.for_admin
    download = for_admin(name, wanted, "safetensors", known_tags(request))
    return file_response(request, download, wanted.have)


@router.put("/validation-set", max_body_size=validation_set.MAX_BYTES, openapi_extra=BINARY_BODY)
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


@router.delete("/validation-set")
def remove_validation_set(service: Running, by: By, name: Name) -> FederationStatus:
    service.coordinator.validating.replace_set(by, name, None)
    return service.coordinator.inspection.status(name)


@router.get("/confusion")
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
