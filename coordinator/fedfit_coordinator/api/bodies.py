"""Binary request and response bodies."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO

from fastapi import Request, Response

from fedfit_core import wire
from fedfit_core.errors import Refusal, RefusedError

CEILING_BYTES = 2**30
"""Above any model that a federation may have."""

BINARY_BODY = {
    "requestBody": {
        "required": True,
        "content": {wire.MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}},
    }
}
"""For the OpenAPI document of a route that reads its body itself."""

_IN_MEMORY_BYTES = 256 * 2**10


class BinaryResponse(Response):
    media_type = wire.MEDIA_TYPE


@asynccontextmanager
async def received(request: Request, limit: int, subject: str) -> AsyncIterator[IO[bytes]]:
    """A large body waits on disk, so that many slow uploads take no memory."""
    too_large = RefusedError(Refusal.TOO_LARGE, f"{subject} is at most {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, buffering=0) as file:
        async for chunk in request.stream():
            if file.tell() + len(chunk) > limit:
                raise too_large
            try:
                while chunk:
                    chunk = chunk[file.write(chunk) :]
            except OSError as error:
                message = f"the coordinator cannot hold an upload: {error.strerror}"
                raise RefusedError(Refusal.UNAVAILABLE, message) from error
        file.seek(0)
        yield file
