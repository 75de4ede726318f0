"""Binary request and response bodies."""

import io
import re
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from itertools import chain
from typing import IO, Annotated, Any
from urllib.parse import quote

from fastapi import Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from fedfit_coordinator.rounds.downloads import Download
from fedfit_coordinator.store.pieces import Body, Pieces
from fedfit_coordinator.store.records import Device
from fedfit_core.formats import wire
from fedfit_core.support.errors import Cause, Refusal, RefusedError

BINARY_BODY = {
    "requestBody": {
        "required": True,
        "content": {wire.MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}},
    }
}
"""For the OpenAPI document of a route that reads its body itself."""

_IN_MEMORY_BYTES = 48 * 2**20


Digest = Annotated[str, Path(pattern=wire.DIGEST_PATTERN, description="LENGTH-CRC32 of the body")]
Offset = Annotated[int, Query(ge=0, le=wire.MAX_BYTES, description="Of this piece in the body")]
Earlier = Annotated[
    str | None,
    Query(pattern=wire.DIGEST_PATTERN, description="The whole body's digest, if this is its end"),
]


class BinaryResponse(Response):
    """In pieces, as each connection keeps its own copy of what a slow device has yet to read.

    A `head` goes first, as a line of JSON.
    """

    media_type = wire.MEDIA_TYPE

    def __init__(
        self,
        content: bytes | memoryview,
        status_code: int = 200,
        headers: dict[str, str] | None = None,
        head: BaseModel | None = None,
    ) -> None:
        self._line = f"{head.model_dump_json()}\n".encode() if head else b""
        length = {"Content-Length": str(len(self._line) + len(content))}
        super().__init__(content, status_code, (headers or {}) | length)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        head = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **head})
        for piece in chain([self._line], wire.in_pieces(self.body)):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


def resumed(request: Request, content: bytes, headers: dict[str, str] | None = None) -> Response:
    """Only the rest, if `If-Range` is the digest of its start. So any replica can go on with it."""
    wanted = re.fullmatch(r"bytes=([0-9]{1,12})-", request.headers.get("Range", ""))
    view, start = memoryview(content), int(wanted[1]) if wanted else 0
    held = request.headers.get("If-Range")
    if 0 < start < len(content) and held == f'"{wire.digest_of(view[:start])}"':
        rest = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
        return BinaryResponse(view[start:], 206, (headers or {}) | rest)
    return BinaryResponse(content, headers=headers)


FILE_REPLY: dict[str, Any] = {
    "response_class": BinaryResponse,
    "responses": {
        206: {"description": "The `Range`, if `If-Range` is the digest of all before it"},
        304: {"description": "`If-None-Match` names this model's `ETag`"},
    },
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
    return resumed(request, download.content, headers)


def pieces_of(request: Request, digest: str) -> Body:
    if isinstance(caller := request.state.caller, Device):
        return Body(f"device {caller.id}", digest, caller.id)
    return Body(caller.name, digest)


class BodyBuffers:
    """Bodies share a little memory. The rest wait on disk, however many come in at once."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._free_bytes = pieces, _IN_MEMORY_BYTES

    @asynccontextmanager
    async def of(
        self, request: Request, limit: int, subject: str, pieces: str | None = None
    ) -> AsyncIterator[IO[bytes]]:
        """With `pieces`, the request has only the end of the body with that digest."""
        too_large = RefusedError(Refusal.TOO_LARGE, f"{subject} is at most {limit} bytes")
        is_chunked = "transfer-encoding" in request.headers
        own = limit if is_chunked else int(request.headers.get("content-length", 0))
        if (expected := max(own, wire.length_in(pieces)) if pieces else own) > limit:
            raise too_large
        body = pieces_of(request, pieces) if pieces else None
        with ExitStack() as stack:
            try:
                file = stack.enter_context(self._place_for(expected))
                if body:
                    # A proxy may send the end in chunks, and then its length is not known.
                    before = expected if is_chunked else expected - own
                    await run_in_threadpool(self._pieces.copy, body, file, before)
                async for chunk in request.stream():
                    if file.tell() + len(chunk) > limit:
                        raise too_large
                    file.write(chunk)
                file.seek(0)
            except OSError as error:
                message = f"the coordinator cannot hold an upload: {error.strerror}"
                raise RefusedError(Refusal.UNAVAILABLE, message) from error
            if body and await run_in_threadpool(wire.digest_of_file, file) != pieces:
                await run_in_threadpool(self._pieces.remove, body)
                message = "some pieces were lost; send them again"
                raise RefusedError(Refusal.CONFLICT, message, cause=Cause.LOST_PIECES)
            yield file
        if body:
            await run_in_threadpool(self._pieces.remove, body)

    @contextmanager
    def _place_for(self, size: int) -> Iterator[IO[bytes]]:
        if size > self._free_bytes:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            try:
                yield file
            finally:
                with suppress(OSError):  # On a full disk, closing tries the failed write again.
                    file.close()
            return
        self._free_bytes -= size
        try:
            yield io.BytesIO()
        finally:
            self._free_bytes += size
