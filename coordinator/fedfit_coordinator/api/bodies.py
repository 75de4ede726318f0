"""Binary request and response bodies."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO, Any
from urllib.parse import quote

from fastapi import Request, Response

from fedfit_coordinator.cutting import Download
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


FILE_REPLY: dict[str, Any] = {
    "response_class": BinaryResponse,
    "responses": {304: {"description": "`If-None-Match` names this model's `ETag`"}},
}


def known_tags(request: Request) -> set[str]:
    tags = request.headers.get("If-None-Match", "").split(",")
    return {tag.strip().removeprefix("W/").strip('"') for tag in tags}


def file_response(request: Request, download: Download) -> Response:
    """The tag is weak, as safetensors writes the same model's metadata in any order."""
    headers = {"ETag": f'W/"{download.tag}"', "Cache-Control": "private, no-cache"}
    if known_tags(request) & {"*", download.tag}:
        return Response(status_code=304, headers=headers)
    name = quote(download.filename)
    headers["Content-Disposition"] = f"attachment; filename=\"{name}\"; filename*=UTF-8''{name}"
    return BinaryResponse(download.content, headers=headers)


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
