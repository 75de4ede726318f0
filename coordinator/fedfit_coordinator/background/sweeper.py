"""Close rounds off the request path, and wake the devices that wait for them."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fedfit_coordinator.admin.metrics import Metrics
from fedfit_coordinator.background.waiting import Waiting
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.database import OUTAGES, first_line
from fedfit_coordinator.store.federations import FederationGoneError
from fedfit_core.messages.protocol import GRACE_SECONDS, Progress

TICK_SECONDS = 0.5
"""How soon a deadline, or another replica's work, is noticed."""

# Every check-in asks for a sweep, and a busy fleet would otherwise keep one running.
_REST_SECONDS = 0.01

_TIDYING_SECONDS = 3600

logger = logging.getLogger(__name__)


class Sweeper:
    """Lives on the event loop; the work itself runs in a thread."""

    def __init__(self, coordinator: Coordinator, metrics: Metrics) -> None:
        self._coordinator, self._metrics = coordinator, metrics
        self.waiting, self._nudged = Waiting(metrics.long_polls), asyncio.Event()
        self._swept_at = self._tidy_at = time.monotonic()
        self.stopping = self._in_outage = False

    def nudge(self) -> None:
        self._nudged.set()

    def stop(self) -> None:
        self.stopping = True
        self.nudge()
        self.waiting.stop()

    async def run(self) -> None:
        while not self.stopping:
            self._nudged.clear()
            began = time.monotonic()
            has_closed_one, latest = await asyncio.to_thread(self._sweep, self.waiting.watched)
            self.waiting.learn(latest, began)
            await asyncio.sleep(_REST_SECONDS)
            if has_closed_one or began >= self._tidy_at:
                await asyncio.to_thread(self._tidy)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._nudged.wait(), TICK_SECONDS)

    def _sweep(self, watched: list[int]) -> tuple[bool, dict[int, Progress]]:
        return self._close_rounds(), self._read_progress(watched)

    def _close_rounds(self) -> bool:
        """No failure may end the sweeping, or hold up another federation. The next tick retries."""
        closing, due = self._coordinator.closing, []
        with self._surviving("look for rounds to close"):
            closing.follow_clock()
            # A process that was frozen has missed its devices just as one that was down.
            if self._in_outage or time.monotonic() - self._swept_at > GRACE_SECONDS:
                closing.allow_for_outage()
                self._in_outage = False
            due = closing.due_rounds()
        for round_ in due:
            with (
                self._surviving(f"publish round {round_.number}"),
                self._metrics.aggregation_seconds.time(),
            ):
                closing.publish(round_)
        self._swept_at = time.monotonic()
        return bool(due)

    def _tidy(self) -> None:
        """While the devices download and train, and so no upload waits for it."""
        with suppress(*OUTAGES):
            if time.monotonic() >= self._tidy_at:
                self._tidy_at = time.monotonic() + _TIDYING_SECONDS
                self._coordinator.pieces.remove_abandoned()
            self._coordinator.closing.catch_up()

    def _read_progress(self, federation_ids: list[int]) -> dict[int, Progress]:
        latest = {}
        for federation_id in federation_ids:
            with self._surviving("read a federation's progress"):
                latest[federation_id] = self._coordinator.leasing.progress(federation_id)
        return latest

    @contextmanager
    def _surviving(self, task: str) -> Iterator[None]:
        try:
            yield
        except OUTAGES as error:
            if not self._in_outage:
                logger.error("could not %s: %s", task, first_line(getattr(error, "orig", error)))
            self._in_outage = True
        except FederationGoneError:
            pass
        except Exception:
            logger.exception("could not %s", task)
