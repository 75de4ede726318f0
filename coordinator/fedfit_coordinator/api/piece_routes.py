"""Routes that take a large body in pieces. Its own route gets the last, with `?pieces=DIGEST`."""

from typing import Annotated

from fastapi import Query, Request

from fedfit_coordinator.api import guards
from fedfit_coordinator.api.bodies import BINARY_BODY, Digest, pieces_of
from fedfit_coordinator.api.context import Running, Service
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import LARGEST_PIECE_BYTES, StoredPieces
from fedfit_core.support.errors import Refusal, RefusedError

of_devices = guards.guarded_router(guards.device, "/v1/device", "device")
of_admins = guards.guarded_router(guards.admin, "/v1", "federations")

Offset = Annotated[int, Query(ge=0, le=wire.MAX_BYTES, description="Of this piece in the body")]


@of_devices.put("/pieces/{digest}", max_body_size=LARGEST_PIECE_BYTES, openapi_extra=BINARY_BODY)
async def upload_piece_of_update(
    service: Running, device: guards.Caller, request: Request, digest: Digest, offset: Offset = 0
) -> StoredPieces:
    """An empty piece asks where to go on."""
    limit = await service.for_device(service.coordinator.uploads.largest_bytes, device)
    return await _store(service, request, digest, offset, limit)


@of_admins.put("/pieces/{digest}", max_body_size=LARGEST_PIECE_BYTES, openapi_extra=BINARY_BODY)
async def upload_piece(
    service: Running, request: Request, digest: Digest, offset: Offset = 0
) -> StoredPieces:
    """Of a federation's weights or of a validation set. An empty piece asks where to go on."""
    return await _store(service, request, digest, offset, wire.MAX_BYTES)


async def _store(
    service: Service, request: Request, digest: str, offset: int, limit: int
) -> StoredPieces:
    if wire.length_in(digest) > limit:
        raise RefusedError(Refusal.TOO_LARGE, f"the whole body is at most {limit} bytes")
    add, body = service.coordinator.pieces.add, pieces_of(request, digest)
    async with service.bodies.of(request, LARGEST_PIECE_BYTES, "a piece") as piece:
        received = await service.for_device(lambda: add(body, offset, piece.read()))
    return StoredPieces(received=received)
