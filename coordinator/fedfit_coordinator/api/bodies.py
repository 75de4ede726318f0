"""Binary request and response bodies."""

import io
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import IO, Any
from urllib.parse import quote

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from fedfit_coordinator.rounds.slicing import Download
from fedfit_core.formats import wire
from fedfit_core.support.errors import Refusal, RefusedError

BINARY_BODY = {
    "requestBody": {
        "required": True,
        "content": {wire.MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}},
    }
}
"""For the OpenAPI document of a route that reads its body itself."""

_IN_MEMORY_BYTES = 48 * 2**20


class BinaryResponse(Response):
    """In pieces, as each connection keeps its own copy of what a slow device has yet to read."""

    media_type = wire.MEDIA_TYPE

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        head = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **head})
        for piece in wire.in_pieces(self.body):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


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


class BodyBuffers:
    """Bodies share a little memory. The rest wait on disk, however many come in at once."""

    def __init__(self) -> None:
        self._free_bytes = _IN_MEMORY_BYTES

    @asynccontextmanager
    async def of(self, request: Request, limit: int, subject: str) -> AsyncIterator[IO[bytes]]:
        too_large = RefusedError(Refusal.TOO_LARGE, f"{subject} is at most {limit} bytes")
        is_chunked = "transfer-encoding" in request.headers
        expected = limit if is_chunked else int(request.headers.get("content-length", 0))
        if expected > limit:
            raise too_large
        with ExitStack() as stack:
            try:
                file = stack.enter_context(self._place_for(expected))
                async for chunk in request.stream():
                    if file.tell() + len(chunk) > limit:
                        raise too_large
                    while chunk:
                        chunk = chunk[file.write(chunk) :]
            except OSError as error:
                message = f"the coordinator cannot hold an upload: {error.strerror}"
                raise RefusedError(Refusal.UNAVAILABLE, message) from error
            file.seek(0)
            yield file

    @contextmanager
    def _place_for(self, size: int) -> Iterator[IO[bytes]]:
        if size > self._free_bytes:
            with tempfile.TemporaryFile(buffering=0) as file:
                yield file
            return
        self._free_bytes -= size
        try:
            yield io.BytesIO()
        finally:
            self._free_bytes += size
