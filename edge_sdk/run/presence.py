"""Tell the coordinator whether its rounds should count on this device, and if not, why."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from edge_sdk.run.control import Control, Restart
from fedfit_core.messages.protocol import HEARTBEAT_SECONDS, IDLE_CHECK_IN_SECONDS, Progress
from fedfit_core.support.errors import BudgetError, FedfitError, StoppedError, WaitTimeoutError

_GOODBYE_SECONDS = 3.0


class Presence:
    """While `expected`, it sends heartbeats in the background: one step can take a Pi minutes."""

    def __init__(
        self,
        check_in: Callable[[bool, str | None], Progress],
        control: Control,
        interval_seconds: float = HEARTBEAT_SECONDS,
    ) -> None:
        self._check_in, self._control, self._interval = check_in, control, interval_seconds
        self._ended = threading.Event()
        # So that a renewal under way cannot arrive after a goodbye, and undo it.
        self._speaking = threading.Lock()
        self._reason: str | None = None
        self._announced_at = 0.0
        self.expected = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._renew, name="fedfit-presence", daemon=True).start()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        """After a stop or an error: one quick try, so that no round waits for this device."""
        self._ended.set()
        if isinstance(error, Restart):
            return
        if self.expected or (error and self._announced_at):
            with suppress(FedfitError), self._control.farewell(_GOODBYE_SECONDS), self._speaking:
                self._check_in(False, reason_for_ending(error))

    def announce(self, reason: str | None) -> Progress:
        """`reason` is why it will not train; None if it will."""
        self.expected |= reason is None
        with self._speaking:
            progress = self._check_in(reason is None, reason)
            self.expected, self._reason = reason is None, reason
        self._announced_at = time.monotonic()
        return progress

    def has_told(self, reason: str) -> bool:
        is_recent = time.monotonic() - self._announced_at < IDLE_CHECK_IN_SECONDS
        return not self.expected and reason == self._reason and is_recent

    def assume(self, *, expected: bool) -> None:
        """What a request for work, or its answer, has settled already."""
        self.expected, self._reason = expected, None

    def _renew(self) -> None:
        while not self._ended.wait(self._interval):
            # The run's own next request meets the same failure, and deals with it.
            with suppress(Exception), self._speaking:
                if self.expected and not self._ended.is_set():
                    self._check_in(True, None)


def reason_for_ending(error: BaseException | None) -> str:
    """Other errors' messages can name the user's files, which must not leave the device."""
    if isinstance(error, BudgetError):
        return str(error)
    if isinstance(error, StoppedError | WaitTimeoutError) or not isinstance(error, Exception):
        return "its run was stopped"
    return f"its run ended with a {type(error).__name__}"
