"""Decide whether now is a good time to train."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from edge_sdk.resources import sensors
from edge_sdk.resources.profile import ROOT

logger = logging.getLogger(__name__)

# Without a gap, a device at its limit would start and stop every second.
_COOLING_CELSIUS = 5.0


class Guard:
    def __init__(
        self,
        max_celsius: float | None,
        min_battery_percent: float | None,
        may_train: Callable[[], bool] | None,
        root: Path = ROOT,
        interval_seconds: float = 1.0,
    ) -> None:
        self._max_celsius, self._min_battery_percent = max_celsius, min_battery_percent
        self._may_train, self._root, self._interval = may_train, root, interval_seconds
        self._hot = False
        self._looked_at = -math.inf
        self._reason: str | None = None

    def obstacle(self) -> str | None:
        """Why training should wait, if it should."""
        if time.monotonic() - self._looked_at >= self._interval:
            self._reason = self._heat() or self._battery() or self._app()
            self._looked_at = time.monotonic()
        return self._reason

    def _heat(self) -> str | None:
        if self._max_celsius is None or (celsius := sensors.read_temperature(self._root)) is None:
            return None
        resume_at = self._max_celsius - _COOLING_CELSIUS
        self._hot = celsius > resume_at if self._hot else celsius >= self._max_celsius
        return f"the device is hot; training resumes at {resume_at:g} °C" if self._hot else None

    def _battery(self) -> str | None:
        if self._min_battery_percent is None:
            return None
        battery = sensors.read_battery(self._root)
        if battery and not battery.plugged_in and battery.percent < self._min_battery_percent:
            return f"the battery is below {self._min_battery_percent:g}% and not charging"
        return None

    def _app(self) -> str | None:
        try:
            allowed = self._may_train is None or self._may_train()
        except Exception:
            logger.exception("the may_train callback failed, which counts as a no")
            allowed = False
        return None if allowed else "the app's may_train callback says no"
