"""Devices that wait for a federation to move on. They cost no query until it does."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from prometheus_client import Gauge

from fedfit_core.messages.protocol import Progress

# All but a few are answered one by one, so that they do not all come back at once.
_SECONDS_BETWEEN_ANSWERS = 0.0025
_ANSWERS_AT_ONCE = 16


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
    """Lives on the event loop. The sweeper reads each watched federation once for all."""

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
