"""Close rounds off the request path, and wake the devices that wait for them."""

import asyncio
import logging
from contextlib import suppress

from fedfit_coordinator.closing import Closing

TICK_SECONDS = 1.0
"""How soon a deadline, or another replica's work, is noticed."""

logger = logging.getLogger(__name__)


class Sweeper:
    """Lives on the event loop; the work itself runs in a thread."""

    def __init__(self, closing: Closing) -> None:
        self._closing = closing
        self._nudged = asyncio.Event()
        self.published = asyncio.Event()
        """Set, and then replaced, when a round closes. Take it before reading the database."""
        self.stopping = False

    def nudge(self) -> None:
        self._nudged.set()

    def stop(self) -> None:
        self.stopping = True
        self.nudge()
        self.published.set()

    async def run(self) -> None:
        while not self.stopping:
            self._nudged.clear()
            if await asyncio.to_thread(self._sweep):
                published, self.published = self.published, asyncio.Event()
                published.set()
            await wait_for_event(self._nudged, TICK_SECONDS)

    def _sweep(self) -> int:
        """No failure may end the sweeping, or hold up another federation. The next tick retries."""
        published = 0
        try:
            for round_ in self._closing.due_rounds():
                try:
                    self._closing.publish(round_)
                    published += 1
                except Exception:
                    logger.exception("could not publish round %d", round_.number)
        except Exception:
            logger.exception("could not look for rounds to close")
        return published


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
