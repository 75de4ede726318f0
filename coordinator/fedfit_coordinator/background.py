"""Work off the request path: close rounds, wake the devices that wait for them, and score."""

import asyncio
import logging
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from prometheus_client import Gauge

from fedfit_coordinator.admin.metrics import Metrics
from fedfit_coordinator.admin.validation import Validation
from fedfit_coordinator.coordinator import Coordinator
from fedfit_coordinator.store.database import OUTAGES, first_line
from fedfit_coordinator.store.federations import FederationGoneError
from fedfit_core.messages.protocol import GRACE_SECONDS, Progress

TICK_SECONDS = 0.5
"""How soon a deadline, or another replica's work, is noticed."""

# Every check-in asks for a sweep, and a busy fleet would otherwise keep one running.
_REST_SECONDS = 0.01

_TIDYING_SECONDS = 3600

# All but a few are answered one by one, so that they do not all come back at once.
_SECONDS_BETWEEN_ANSWERS = 0.0025
_ANSWERS_AT_ONCE = 16

logger = logging.getLogger(__name__)


class Sweeper:
    """Closes rounds and wakes devices. It lives on the event loop, and works in a thread."""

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
            if has_closed_one or began >= self._tidy_at or self._coordinator.closing.owes_scrub:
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
        with self._surviving("make a version without what was withdrawn"):
            for federation_id in self._coordinator.settling.left_over():
                self._coordinator.settling.settle(federation_id)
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


class _Wish(NamedTuple):
    after: int
    or_until_active: bool
    group_step: int | None

    def is_met(self, progress: Progress) -> bool:
        if self.group_step not in (None, progress.group_step):
            return True
        is_active = progress.version == self.after and not progress.is_idle
        return progress.version > self.after or (self.or_until_active and is_active)


class Waiting:
    """Devices that wait for a federation to move on. They cost no query until it does.

    Lives on the event loop. The sweeper reads each watched federation once for all.
    """

    def __init__(self, gauge: Gauge) -> None:
        self._gauge, self._watchers = gauge, Counter[int]()
        self._waiters = defaultdict[int, defaultdict[_Wish, dict[asyncio.Future[None], None]]](
            lambda: defaultdict(dict)
        )
        self._latest: Mapping[int, Progress] = {}
        self._due = deque[asyncio.Future[None]]()
        self._read_at = self._next_answer_at = 0.0
        self._answering: asyncio.TimerHandle | None = None
        self._is_stopping = False

    @property
    def watched(self) -> list[int]:
        return list(self._watchers)

    def latest(self, federation_id: int, read_after: float = 0) -> Progress | None:
        return self._latest.get(federation_id) if self._read_at >= read_after else None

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
                self._waiters.pop(federation_id, None)

    async def await_version(
        self,
        federation_id: int,
        after: int,
        seconds: float,
        *,
        or_until_active: bool = False,
        group_step: int | None = None,
    ) -> Progress | None:
        """Ends early for a later version or another `group_step`.

        None if the time was too short to learn anything.
        """
        began, wish = time.monotonic(), _Wish(after, or_until_active, group_step)
        if (known := self.latest(federation_id)) and known.version > after:
            return known
        if self._is_stopping:
            return None
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        timer = loop.call_later(seconds, self._answer, woken)
        with self.watching(federation_id), self._gauge.track_inprogress():
            (alike := self._waiters[federation_id][wish])[woken] = None
            try:
                await woken
            finally:
                timer.cancel()
                alike.pop(woken, None)
                if not alike and self._waiters[federation_id].get(wish) is alike:
                    del self._waiters[federation_id][wish]
        if (known := self.latest(federation_id)) and wish.is_met(known):
            return known
        return self.latest(federation_id, read_after=began)

    def learn(self, latest: Mapping[int, Progress], read_at: float) -> None:
        self._latest, self._read_at = latest, read_at
        for federation_id, progress in latest.items():
            for wish in list(self._waiters.get(federation_id, ())):
                if wish.is_met(progress):
                    self._answer(*self._waiters[federation_id].pop(wish))

    def stop(self) -> None:
        self._is_stopping = True
        for by_wish in self._waiters.values():
            for alike in by_wish.values():
                self._due += alike
        while self._due:
            self._wake_next()

    def _answer(self, *waiters: asyncio.Future[None]) -> None:
        self._due += waiters
        if self._answering is None:
            self._answer_in_turn()

    def _answer_in_turn(self) -> None:
        now, loop = time.monotonic(), asyncio.get_running_loop()
        turn = max(self._next_answer_at, now - _ANSWERS_AT_ONCE * _SECONDS_BETWEEN_ANSWERS)
        while self._due and turn <= now:
            turn += _SECONDS_BETWEEN_ANSWERS * self._wake_next()
        self._next_answer_at = turn
        self._answering = loop.call_later(turn - now, self._answer_in_turn) if self._due else None

    def _wake_next(self) -> bool:
        if is_waiting := not (waiter := self._due.popleft()).done():
            waiter.set_result(None)
        return is_waiting


class Scorer(threading.Thread):
    """Scores versions on their validation sets."""

    def __init__(self, validating: Validation) -> None:
        super().__init__(name="fedfit-scorer", daemon=True)
        self._validating, self._stopping = validating, threading.Event()

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                if self._validating.score_next(self._stopping.is_set):
                    continue
            except (*OUTAGES, FederationGoneError):
                pass  # The sweeper reports an outage, and a deleted federation needs no scores.
            except Exception:
                logger.exception("could not score a version")
            self._stopping.wait(TICK_SECONDS)

    def stop(self) -> None:
        self._stopping.set()
        self.join()
