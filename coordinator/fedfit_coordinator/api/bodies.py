"""Binary request and response bodies."""

from fastapi import Request, Response

from fedfit_core import wire
from fedfit_core.errors import Refusal, RefusedError

CEILING_BYTES = 2**30
"""Above any model that a federation may have."""


class BinaryResponse(Response):
    media_type = wire.MEDIA_TYPE


async def read_body(request: Request, limit: int, subject: str) -> bytes:
    too_large = RefusedError(Refusal.TOO_LARGE, f"{subject} is at most {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    chunks, size = [], 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limit:
            raise too_large
        chunks.append(chunk)
    return b"".join(chunks)
