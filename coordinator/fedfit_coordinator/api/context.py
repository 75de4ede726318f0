"""What the routes share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, TypeVar, TypeVarTuple

import anyio
from fastapi import Depends, Request

from fedfit_coordinator.api.bodies import Reception
from fedfit_coordinator.api.metrics import Metrics
from fedfit_coordinator.api.rates import Rates
from fedfit_coordinator.api.sweeper import Sweeper
from fedfit_coordinator.coordinator import Coordinator

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_DEVICE_THREADS = 4
_UPDATES_IN_MEMORY = 2
_ERRANDS_AT_ONCE = 2


@dataclass(frozen=True)
class Service:
    coordinator: Coordinator
    sweeper: Sweeper
    metrics: Metrics
    admin_token_hash: str
    public_url: str | None
    rates: Rates = field(default_factory=Rates)
    reception: Reception = field(default_factory=Reception)
    update_turns: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_UPDATES_IN_MEMORY)
    )
    _errand_turns: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_ERRANDS_AT_ONCE)
    )
    _device_threads: anyio.CapacityLimiter = field(
        default_factory=lambda: anyio.CapacityLimiter(_DEVICE_THREADS)
    )

    async def for_device(
        self, work: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """On a few threads of their own, so that an admin never queues behind a whole fleet."""
        return await anyio.to_thread.run_sync(work, *arguments, limiter=self._device_threads)

    async def for_errand(
        self, work: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """What a whole fleet may ask at once queues apart from the work that closes rounds."""
        async with self._errand_turns:
            return await self.for_device(work, *arguments)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Running = Annotated[Service, Depends(_service)]
