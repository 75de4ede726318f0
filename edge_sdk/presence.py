"""Tell the coordinator whether its rounds should count on this device."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from edge_sdk.control import Control
from fedfit_core.errors import FedfitError
from fedfit_core.protocol import GRACE_SECONDS, Progress

_GOODBYE_SECONDS = 3.0


class Presence:
    """While `expected`, it renews that in the background: measuring can take a Pi minutes."""

    def __init__(
        self,
        check_in: Callable[[bool], Progress],
        control: Control,
        interval_seconds: float = GRACE_SECONDS / 2,
    ) -> None:
        self._check_in, self._control, self._interval = check_in, control, interval_seconds
        self._ended = threading.Event()
        self.expected = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._renew, name="fedfit-presence", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        """After a stop or an error: one quick try, so that no round waits for this device."""
        self._ended.set()
        if self.expected:
            self._control.begin(_GOODBYE_SECONDS)
            with suppress(FedfitError):
                self._check_in(False)

    def announce(self, will_train: bool) -> Progress:
        self.expected |= will_train
        progress = self._check_in(will_train)
        self.expected = will_train
        return progress

    def _renew(self) -> None:
        while not self._ended.wait(self._interval):
            if self.expected:
                # The run's own next request meets the same failure, and deals with it.
                with suppress(Exception):
                    self._check_in(True)
