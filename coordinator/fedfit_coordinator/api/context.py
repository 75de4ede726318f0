"""What the routes share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, TypeVar, TypeVarTuple

import anyio
from fastapi import Depends, Path, Query, Request

from fedfit_coordinator.admin.metrics import Metrics
from fedfit_coordinator.api.bodies import BodyBuffers, pieces_of
from fedfit_coordinator.api.limits import Rates
from fedfit_coordinator.background import Sweeper
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.paging import Window
from fedfit_core.creation import NewFederation, Start
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import LARGEST_PIECE_BYTES, StoredPieces
from fedfit_core.support.errors import Refusal, RefusedError

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

Preparer = Callable[[NewFederation], tuple[NewFederation, Start | None]]
"""Gives a request that names no model the usual one, with its weights."""

_DEVICE_THREADS = 4
_UPDATES_IN_MEMORY = 3
_FLEET_REQUESTS_AT_ONCE = 2

# PostgreSQL cannot hold a NUL, nor even look for one.
_TEXT = r"^[^\x00]*$"

Name = Annotated[str, Path(max_length=64, pattern=_TEXT, examples=["pets"])]
Id = Annotated[int, Path(ge=1, lt=2**63)]
Number = Annotated[int, Path(ge=0, lt=2**31)]
Text = Annotated[str | None, Query(max_length=200, pattern=_TEXT)]


@dataclass(frozen=True)
class Service:
    coordinator: Coordinator
    sweeper: Sweeper
    metrics: Metrics
    admin_token_hash: str
    prove: Callable[[str], str]
    """Ties an authority's fingerprint to the first admin token."""
    public_url: str | None
    bodies: BodyBuffers
    prepare: Preparer
    rates: Rates = field(default_factory=Rates)
    update_turns: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_UPDATES_IN_MEMORY)
    )
    _fleet_turns: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_FLEET_REQUESTS_AT_ONCE)
    )
    _device_threads: anyio.CapacityLimiter = field(
        default_factory=lambda: anyio.CapacityLimiter(_DEVICE_THREADS)
    )

    async def for_device(
        self, work: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """On a few threads of their own, so that an admin never queues behind a whole fleet."""
        return await anyio.to_thread.run_sync(work, *arguments, limiter=self._device_threads)

    async def for_whole_fleet(
        self, work: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """What a whole fleet may ask at once queues apart from the work that closes rounds."""
        async with self._fleet_turns:
            return await self.for_device(work, *arguments)

    async def store_piece(
        self, request: Request, digest: str, offset: int, limit: int
    ) -> StoredPieces:
        """Of a large body. Its own route gets the last, with `?pieces=DIGEST`."""
        if wire.length_in(digest) > limit:
            raise RefusedError(Refusal.TOO_LARGE, f"the whole body is at most {limit} bytes")
        add, body = self.coordinator.pieces.add, pieces_of(request, digest)
        async with self.bodies.of(request, LARGEST_PIECE_BYTES, "a piece") as piece:
            received = await self.for_device(lambda: add(body, offset, piece.read()))
        return StoredPieces(received=received)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Running = Annotated[Service, Depends(_service)]


async def _window(
    cursor: Annotated[
        int | None, Query(ge=0, lt=2**53, description="The `next` of the page before")
    ] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Window:
    return Window(cursor, limit)


Paging = Annotated[Window, Depends(_window)]


async def _public_url(
    service: Running,
    request: Request,
    called_as: Annotated[
        str | None,
        Query(max_length=2000, pattern=r"^https?://[!-~]+$", description="The caller's own URL"),
    ] = None,
) -> str:
    """Any proxy's headers are believed, as the result goes only back to the admin who asked."""

    def forwarded(name: str, default: str) -> str:
        return request.headers.get(f"X-Forwarded-{name}", default).partition(",")[0].strip()

    scheme, host = forwarded("Proto", request.url.scheme), forwarded("Host", request.url.netloc)
    seen = f"{scheme}://{host}{forwarded('Prefix', '')}"
    return (service.public_url or called_as or seen).rstrip("/")


PublicUrl = Annotated[str, Depends(_public_url)]
