"""Close rounds off the request path, and wake the devices that wait for them."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fedfit_coordinator.admin.metrics import Metrics
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.database import OUTAGES, first_line
from fedfit_coordinator.store.federations import FederationGoneError
from fedfit_core.messages.protocol import GRACE_SECONDS, Progress

TICK_SECONDS = 0.5
"""How soon a deadline, or another replica's work, is noticed."""

# Every check-in asks for a sweep, and a busy fleet would otherwise keep one running.
_REST_SECONDS = 0.01

# All but a few waiting devices are answered one by one, so that they do not all come back at once.
_SECONDS_BETWEEN_ANSWERS = 0.004
_ANSWERS_AT_ONCE = 8

logger = logging.getLogger(__name__)


class Sweeper:
    """Lives on the event loop; the work itself runs in a thread.

    It reads each watched federation's progress once for all the devices that wait for it.
    """

    def __init__(self, coordinator: Coordinator, metrics: Metrics) -> None:
        self._coordinator, self._metrics = coordinator, metrics
        self._nudged, self._changed = asyncio.Event(), asyncio.Event()
        self._watchers = Counter[int]()
        self._latest: dict[int, Progress] = {}
        self._next_answer_at, self._swept_at = 0.0, time.monotonic()
        self.stopping = self._in_outage = False

    def nudge(self) -> None:
        self._nudged.set()

    def stop(self) -> None:
        self.stopping = True
        self.nudge()
        self._changed.set()

    async def await_version(
        self, federation_id: int, after: int, seconds: float, *, or_until_active: bool = False
    ) -> Progress | None:
        """None if there is no later version in time, or the coordinator is stopping."""
        with (
            self.watching(federation_id),
            suppress(TimeoutError),
            self._metrics.long_polls.track_inprogress(),
        ):
            async with asyncio.timeout(seconds):
                while not self.stopping:
                    latest = self._latest.get(federation_id)
                    if latest and (
                        latest.version > after
                        or (or_until_active and latest.version == after and not latest.is_idle)
                    ):
                        await self._take_turn()
                        return self._latest.get(federation_id, latest)
                    await self._changed.wait()
        return None

    @contextmanager
    def watching(self, federation_id: int) -> Iterator[None]:
        """A version that this replica publishes within the block is noticed without a tick."""
        self._watchers[federation_id] += 1
        try:
            yield
        finally:
            self._watchers[federation_id] -= 1
            if not self._watchers[federation_id]:
                del self._watchers[federation_id]

    async def run(self) -> None:
        while not self.stopping:
            self._nudged.clear()
            has_closed_one = await asyncio.to_thread(self._close_rounds)
            before = self._news()
            self._latest = await asyncio.to_thread(self._read_progress, list(self._watchers))
            if self._news() - before:
                changed, self._changed = self._changed, asyncio.Event()
                changed.set()
            if has_closed_one:
                await asyncio.to_thread(self._catch_up)
            await asyncio.sleep(_REST_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._nudged.wait(), TICK_SECONDS)

    def _news(self) -> set[tuple[int, int, bool]]:
        return {(key, one.version, one.is_idle) for key, one in self._latest.items()}

    async def _take_turn(self) -> None:
        now = asyncio.get_running_loop().time()
        turn = max(now - _ANSWERS_AT_ONCE * _SECONDS_BETWEEN_ANSWERS, self._next_answer_at)
        self._next_answer_at = turn + _SECONDS_BETWEEN_ANSWERS
        await asyncio.sleep(turn - now)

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

    def _catch_up(self) -> None:
        """While the devices download and train, and so no upload waits for it."""
        with suppress(*OUTAGES):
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
