"""Routes for admins."""

from typing import Annotated

from fastapi import Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from fedfit_coordinator.api import guards
from fedfit_coordinator.api.bodies import BINARY_BODY, CEILING_BYTES, BinaryResponse, received
from fedfit_coordinator.api.context import Running, Service
from fedfit_core.admin import CreatedFederation, FederationList, FederationStatus
from fedfit_core.federation import NewFederation
from fedfit_core.model_file import encode_model
from fedfit_core.start import Start, decode_creation
from fedfit_export.graph import export_onnx

router = guards.guarded_router(guards.admin, "/v1/federations", "admin")

Name = Annotated[str, Path(max_length=64, pattern=r"^[^\x00]*$")]
MacsFraction = Annotated[float, Query(gt=0, le=1, description="At most this share of the MACs")]


@router.post("", status_code=201)
def create_federation(service: Running, request: Request, body: NewFederation) -> CreatedFederation:
    """Create a federation. This is the only response that shows its join token."""
    return _create(service, request, body, None)


@router.post(
    "/with-weights", status_code=201, max_body_size=CEILING_BYTES, openapi_extra=BINARY_BODY
)
async def create_federation_with_weights(service: Running, request: Request) -> CreatedFederation:
    """The same, from a payload that holds the request and the weights to start from."""
    async with received(request, CEILING_BYTES, "a model") as body:
        return await run_in_threadpool(
            lambda: _create(service, request, *decode_creation(body.read()))
        )


@router.get("")
def list_federations(service: Running) -> FederationList:
    return FederationList(federations=service.coordinator.administration.summaries())


@router.get("/{name}")
def read_federation(service: Running, name: Name) -> FederationStatus:
    return service.coordinator.administration.status(name)


@router.get("/{name}/model.onnx", response_class=BinaryResponse)
def download_onnx(service: Running, name: Name, macs_fraction: MacsFraction = 1) -> Response:
    """The latest version, at the largest trained size within the limit."""
    return BinaryResponse(
        export_onnx(*service.coordinator.downloads.for_admin(name, macs_fraction))
    )


@router.get("/{name}/model.safetensors", response_class=BinaryResponse)
def download_safetensors(service: Running, name: Name, macs_fraction: MacsFraction = 1) -> Response:
    """The same model, under torch's tensor names."""
    model, provenance = service.coordinator.downloads.for_admin(name, macs_fraction)
    return BinaryResponse(encode_model(model, provenance.classes))


def _create(
    service: Service, request: Request, body: NewFederation, start: Start | None
) -> CreatedFederation:
    administration = service.coordinator.administration
    join_token = administration.create(body, start)
    return CreatedFederation(
        **administration.status(body.name).model_dump(),
        join_token=join_token,
        url=(service.public_url or str(request.base_url)).rstrip("/"),
    )
