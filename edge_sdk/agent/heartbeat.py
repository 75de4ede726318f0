"""Tell the coordinator that its rounds can still count on this device."""

import threading
from collections.abc import Callable
from contextlib import suppress

from fedfit_core.messages.protocol import HEARTBEAT_SECONDS, Progress
from fedfit_core.support.errors import BudgetError, StoppedError, WaitTimeoutError


class Heartbeat:
    """It has a thread of its own, as one step can take a Pi minutes.

    `check_in` takes the reason why the device will not train, or None if it will. `interrupt` is
    called while the loop waits for a beat to end, and raises to abandon that.
    """

    def __init__(
        self,
        check_in: Callable[[str | None], Progress],
        interrupt: Callable[[], None],
        interval_seconds: float = HEARTBEAT_SECONDS,
    ) -> None:
        self._check_in, self._interval = check_in, interval_seconds
        self._interrupt = interrupt
        self._ended = threading.Event()
        # So that a beat under way cannot arrive after a goodbye, and undo it.
        self._speaking = threading.Lock()
        self.is_on = self.has_spoken = False
        threading.Thread(target=self._beat, name="fedfit-heartbeat", daemon=True).start()

    def announce(self, absence: str | None) -> Progress:
        # If the answer is lost, the coordinator may count on it all the same.
        self.is_on |= absence is None
        while not self._speaking.acquire(timeout=0.1):
            self._interrupt()
        try:
            progress = self._check_in(absence)
            self.is_on, self.has_spoken = absence is None, True
        finally:
            self._speaking.release()
        return progress

    def end(self) -> None:
        self._ended.set()

    def _beat(self) -> None:
        while not self._ended.wait(self._interval):
            # The loop's own next request meets the same failure, and deals with it.
            with suppress(Exception), self._speaking:
                if self.is_on and not self._ended.is_set():
                    self._check_in(None)


def reason_for_ending(error: BaseException) -> str:
    """Other errors' messages can name the user's files, which must not leave the device."""
    if isinstance(error, BudgetError):
        return str(error)
    if isinstance(error, StoppedError | WaitTimeoutError) or not isinstance(error, Exception):
        return "its run was stopped"
    return f"its run ended with a {type(error).__name__}"
