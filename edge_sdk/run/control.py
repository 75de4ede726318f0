"""Stop, pause and time out a run, say what it is doing, and retry while the coordinator is away."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from edge_sdk.status import Phase
from fedfit_core.support.errors import StoppedError, UnreachableError, WaitTimeoutError

logger = logging.getLogger(__name__)

_PAUSED = "the app paused training"

# Up to then the work stays in memory. After it, other devices should not wait for this one.
_LONGEST_HOLD_SECONDS = 30.0

Result = TypeVar("Result")

QUICK_ATTEMPTS = 5
"""For a first contact or a plain fetch, where a wrong URL should not take long to learn of."""

_FIRST_DELAY_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 30.0
LONGEST_HINT_SECONDS = 3600.0


class HeldTooLong(Exception):
    """Training was held for so long that its round is better given back."""


class Restart(Exception):
    """The run begins again, as the classes have changed or other work has to come first."""


class _NewImages(Exception):
    pass


class Control:
    """`obstacle` returns why the device should not train now, if there is a reason."""

    def __init__(self, obstacle: Callable[[], str | None], on_change: Callable[[], None]) -> None:
        self._obstacle, self._on_change = obstacle, on_change
        self._stop = threading.Event()
        self._timeout: float | None = None
        self._began = time.monotonic()
        self._hold: tuple[float, Phase, str] | None = None
        self._farewell_until: float | None = None
        self._is_idling = self._may_restart = False
        self.wants_restart = False
        self.on_trouble: Callable[[], None] = lambda: None
        """Called before each wait for trouble to pass."""
        self.has_new_images = False
        self.paused = False
        self.activity = (Phase.IDLE, "not running")
        self.fraction: float | None = None

    def begin(self, timeout: float | None) -> None:
        self._stop.clear()
        self._timeout, self._began, self._hold = timeout, time.monotonic(), None

    def stop(self) -> None:
        self._stop.set()

    @contextmanager
    def farewell(self, seconds: float) -> Iterator[None]:
        """A moment in which even a run that was stopped may speak."""
        self._farewell_until = time.monotonic() + seconds
        try:
            yield
        finally:
            self._farewell_until = None

    @contextmanager
    def idling(self) -> Iterator[None]:
        """A wait that ends early when the app adds an image."""
        self._is_idling = True
        try:
            with suppress(_NewImages):
                yield
        finally:
            self._is_idling = False

    @contextmanager
    def restartable(self, allowed: bool = True) -> Iterator[None]:
        before, self._may_restart = self._may_restart, allowed
        try:
            yield
        finally:
            self._may_restart = before

    def report(self, phase: Phase, detail: str, fraction: float | None = None) -> None:
        if (phase, detail) != self.activity:
            self.activity, self.fraction = (phase, detail), fraction
            logger.debug("%s: %s", phase, detail)
            self._on_change()

    def report_detail(self, detail: str, fraction: float | None = None) -> None:
        self.report(self.activity[0], detail, fraction)

    def report_loading(self, detail: str, fraction: float | None) -> None:
        """For loading in the app's own process, which a stop must end too."""
        self.check()
        self.report(Phase.LOADING, detail, fraction)

    def check(self) -> None:
        """Raise if the run should end."""
        if self._farewell_until is not None:
            if time.monotonic() > self._farewell_until:
                raise StoppedError("training was stopped")
            return
        if self._stop.is_set():
            raise StoppedError("training was stopped")
        if self._may_restart and self.wants_restart:
            raise Restart
        if self._is_idling and self.has_new_images:
            raise _NewImages
        if self._timeout is not None and time.monotonic() - self._began > self._timeout:
            phase, detail = self.activity
            raise WaitTimeoutError(f"timed out after {self._timeout:g} s while {phase}: {detail}")

    def sleep(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self._stop.wait(min(left, 0.25))
            self.check()

    def reason_to_wait(self) -> str | None:
        return _PAUSED if self.paused else self._obstacle()

    def supervise(self) -> bool:
        """Called often while the worker works. True tells it to hold its training still."""
        self.check()
        if reason := self.reason_to_wait() if self._is_training() else None:
            self._hold = self._hold or (time.monotonic(), *self.activity)
            self.report(Phase.PAUSED, reason)
            if time.monotonic() - self._hold[0] > _LONGEST_HOLD_SECONDS:
                self._hold = None
                raise HeldTooLong
        elif self._hold:
            self.report(*self._hold[1:])
            self._hold = None
        return reason is not None

    def _is_training(self) -> bool:
        return self.activity[0] in (Phase.TRAINING, Phase.MEASURING, Phase.PAUSED)


def retry_delay(
    failures: int, hint: float | None, rng: random.Random, longest: float = _LONGEST_DELAY_SECONDS
) -> float:
    """Doubling, never before the hint, and jittered so that a fleet does not return at once."""
    backoff = min(longest, _FIRST_DELAY_SECONDS * 2.0 ** min(failures - 1, 20))
    return min(hint or 0, LONGEST_HINT_SECONDS) + rng.uniform(backoff / 2, backoff)


def with_retries(
    step: Callable[[], Result], control: Control, attempts: int | None = None
) -> Result:
    """Without `attempts`, only a stop or the run's timeout ends the trying."""
    rng = random.Random()
    failures, activity = 0, control.activity
    while True:
        try:
            result = step()
        except UnreachableError as error:
            if (failures := failures + 1) == attempts:
                raise
            if failures == 1 and attempts is None:
                logger.warning("%s; trying again", error)
            control.report(Phase.WAITING, str(error))
            control.on_trouble()
            control.sleep(retry_delay(failures, error.retry_after, rng))
        else:
            if failures:
                control.report(*activity)
            return result
